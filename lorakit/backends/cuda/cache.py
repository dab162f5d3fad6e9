"""The paged keys and values in FlashInfer's layout, the workspace of their attention, and the recurrent state."""

import torch

from lorakit.backends.cuda.buckets import MOST_ROWS, Bucket
from lorakit.backends.cuda.gpu import Gpu
from lorakit.backends.cuda.pages import HEAD_SIZES, padded_head_size
from lorakit.backends.protocol import CacheLayout, CacheShape, CacheSizes
from lorakit.backends.torch.cache import TorchCache
from lorakit.base.batch import BLOCK_TOKENS, BatchSpan, StateSlots
from lorakit.base.errors import ModelError

# What the self-check uses.
LEAST_BLOCKS = 56
LEAST_STATE_SLOTS = 3
# The query rows that a program of FlashInfer takes.
_TILE_HEIGHTS = (16, 64, 128)
_WIDEST_HEADS_TILE_HEIGHTS = (16, 32)


class PagedGroup:
    """The keys and values of the layers that have a window, or of those that have none."""

    def __init__(self, shape: CacheShape, scratch_block: int, dtype: torch.dtype, gpu: Gpu) -> None:
        if shape.head_size > HEAD_SIZES[-1]:
            limit = f"they take heads of {HEAD_SIZES[-1]} elements at most"
            raise ModelError(f"{limit}, and these have {shape.head_size}")
        self.shape = shape
        self.gpu = gpu
        self.scratch_block = scratch_block
        head_size = padded_head_size(shape.head_size)
        size = (shape.layers, 2, scratch_block + 1, BLOCK_TOKENS, shape.heads, head_size)
        self.pages = torch.zeros(size, dtype=dtype, device=gpu.device)
        # The same memory, as the reference pass reads it.
        self.slots = self.pages.flatten(2, 3)[..., : shape.head_size]
        self._workspaces: dict[int, torch.Tensor] = {}

    def workspace(self, query_heads: int) -> torch.Tensor:
        """For the partial results of long pasts that are split among programs.

        All of the group's plans share it.
        """
        if query_heads not in self._workspaces:
            kv_heads, head_size = self.pages.shape[-2:]
            nbytes = workspace_bytes(query_heads, kv_heads, head_size, self.gpu.multiprocessors)
            self._workspaces[query_heads] = self.pages.new_zeros(nbytes, dtype=torch.uint8)
        return self._workspaces[query_heads]


class CudaCache:
    def __init__(self, layout: CacheLayout, sizes: CacheSizes, dtype: torch.dtype, gpu: Gpu) -> None:
        self.gpu = gpu
        self.dtype = dtype
        # Each group ends in a block for rows that only pad. The engine's cache manager does not know of it.
        self.scratch_block = max(sizes.blocks, LEAST_BLOCKS)
        window_scratch_block = max(sizes.window_blocks, LEAST_BLOCKS)
        self.padding = BatchSpan(
            rows=1,
            first_position=0,
            blocks=(self.scratch_block,),
            window_blocks=(window_scratch_block,),
            state=StateSlots(None, ()),
        )
        self.full = PagedGroup(layout.full, self.scratch_block, dtype, gpu) if layout.full else None
        self.windowed = PagedGroup(layout.windowed, window_scratch_block, dtype, gpu) if layout.windowed else None
        self.state = None
        if layout.state:
            size = layout.state.layers, max(sizes.state_slots, LEAST_STATE_SLOTS), layout.state.floats
            self.state = torch.zeros(size, dtype=torch.float32, device=gpu.device)

    def group(self, window: int) -> PagedGroup:
        """Of the layers that have this window, where 0 is none."""
        group = self.windowed if window else self.full
        assert group is not None
        return group

    def for_torch(self) -> TorchCache:
        """The same keys and values, as a pass in plain torch reads them."""
        full, windowed = (group.slots if group else None for group in (self.full, self.windowed))
        return TorchCache(self.gpu.device, full, windowed)

    def discard(self) -> None:
        """Graphs hold the addresses, so the memory stays."""


def workspace_bytes(query_heads: int, kv_heads: int, head_size: int, multiprocessors: int) -> int:
    """The most that FlashInfer's planner takes: a float32 result and its log-sum for each row of each tile.

    It splits into as many tiles as fill the GPU twice, and for a graph keeps room for the most that the rows can make.
    """
    group = query_heads // kv_heads
    queries = MOST_ROWS * group
    filling_tiles = 2 * multiprocessors // kv_heads
    heights = _WIDEST_HEADS_TILE_HEIGHTS if head_size == HEAD_SIZES[-1] else _TILE_HEIGHTS
    tallest = heights[-1]
    decoding_height = next((height for height in heights if group <= height), tallest)
    tile_rows = max(
        filling_tiles * tallest,
        queries + MOST_ROWS * decoding_height,
        queries + Bucket(MOST_ROWS).shared_readers * tallest,
    )
    return query_heads * tile_rows * (head_size + 1) * 4 + 2**20
