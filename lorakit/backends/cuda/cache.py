"""The paged keys and values in FlashInfer's layout, and the workspace of the attention that reads them."""

import torch

from lorakit.backends.cuda.buckets import MOST_ROWS, Bucket
from lorakit.backends.cuda.gpu import Gpu
from lorakit.backends.cuda.pages import HEAD_SIZES, padded_head_size
from lorakit.backends.protocol import CacheShape
from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.errors import ModelError

LEAST_BLOCKS = 56  # which the self-check uses
_TILE_HEIGHTS = (16, 64, 128)  # the query rows that a program of FlashInfer takes


class CudaCache:
    def __init__(self, shape: CacheShape, blocks: int, dtype: torch.dtype, gpu: Gpu, full_layers: int = 0) -> None:
        """The layers with a window come after the `full_layers`, and use the same block numbers."""
        if shape.head_size > HEAD_SIZES[-1]:
            limit = f"they take heads of {HEAD_SIZES[-1]} elements at most"
            raise ModelError(f"{limit}, and these have {shape.head_size}")
        self.shape = shape
        self.gpu = gpu
        self.full_layers = full_layers
        # For rows that only pad. The engine's cache manager does not know of it.
        self.scratch_block = max(blocks, LEAST_BLOCKS)
        head_size = padded_head_size(shape.head_size)
        size = (shape.layers, 2, self.scratch_block + 1, BLOCK_TOKENS, shape.heads, head_size)
        self.pages = torch.zeros(size, dtype=dtype, device=gpu.device)
        # The same memory, as the reference pass reads it.
        self.slots = self.pages.flatten(2, 3)[..., : shape.head_size]
        self._workspace: torch.Tensor | None = None

    def discard(self) -> None:
        """Graphs hold the pages' addresses, so the memory stays."""

    def workspace(self, query_heads: int) -> torch.Tensor:
        """For the partial results of long pasts that are split among programs.

        All of a model's plans share it.
        """
        if self._workspace is None:
            kv_heads, head_size = self.pages.shape[-2:]
            nbytes = workspace_bytes(query_heads, kv_heads, head_size, self.gpu.multiprocessors)
            self._workspace = torch.zeros(nbytes, dtype=torch.uint8, device=self.gpu.device)
        return self._workspace


def workspace_bytes(query_heads: int, kv_heads: int, head_size: int, multiprocessors: int) -> int:
    """The most that FlashInfer's planner takes: a float32 result and its log-sum for each row of each tile.

    It splits into as many tiles as fill the GPU twice, and for a graph keeps room for the most that the rows can make.
    """
    group = query_heads // kv_heads
    queries = MOST_ROWS * group
    filling_tiles = 2 * multiprocessors // kv_heads
    tallest = _TILE_HEIGHTS[-1]
    decoding_height = next((height for height in _TILE_HEIGHTS if group <= height), tallest)
    tile_rows = max(
        filling_tiles * tallest,
        queries + MOST_ROWS * decoding_height,
        queries + Bucket(MOST_ROWS).shared_readers * tallest,
    )
    return query_heads * tile_rows * (head_size + 1) * 4 + 2**20
