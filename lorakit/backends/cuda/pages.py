"""Where a step's rows write in the cache and what they read, as FlashInfer wants it.

Pure functions on the host.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lorakit.backends.indexing import first_seen
from lorakit.base.batch import BLOCK_TOKENS, BatchSpan, blocks_for

Indices: TypeAlias = NDArray[np.int32]

HEAD_SIZES = (64, 128, 256, 512)


class Reader(NamedTuple):
    """Neighbouring rows that attend to the same tokens. FlashInfer calls that a request."""

    rows: int
    blocks: Sequence[int]  # any beyond `tokens` are ignored
    tokens: int


@dataclass(frozen=True)
class PageTable:
    row_starts: Indices  # [readers + 1]
    page_starts: Indices  # [readers + 1]
    pages: Indices
    last_page_tokens: Indices  # [readers], from 1 to a whole block


class SharedPrefixGroup(NamedTuple):
    """Neighbouring spans whose past begins with the same `blocks` blocks."""

    spans: Sequence[BatchSpan]
    blocks: int

    @property
    def saved_tokens(self) -> int:
        return (len(self.spans) - 1) * self.blocks * BLOCK_TOKENS


@dataclass(frozen=True)
class Cascade:
    """Attention in two levels: a group reads its shared prefix once, and each span reads the rest of its past."""

    shared: list[Reader]
    own: list[Reader]
    is_shared: NDArray[np.bool_]  # for each row, whether its result from the shared level counts


def padded_head_size(head_size: int) -> int:
    """Zeros at the end of a head add nothing to a score, and come out as zeros."""
    return min((size for size in HEAD_SIZES if size >= head_size), default=head_size)


def cache_slots(spans: Sequence[BatchSpan], is_windowed: bool = False) -> list[int]:
    """Where each row's key and value go, in one group of layers."""
    slots = []
    for span in spans:
        blocks = span.window_blocks if is_windowed else span.blocks
        for position in range(span.first_position, span.first_position + span.rows):
            index, offset = divmod(position, BLOCK_TOKENS)
            slots.append(blocks[index] * BLOCK_TOKENS + offset)
    return slots


def readers_of(spans: Sequence[BatchSpan], skipped_blocks: int = 0) -> list[Reader]:
    return [_reader(span, span.blocks, skipped_blocks) for span in spans]


def window_readers_of(spans: Sequence[BatchSpan], window: int) -> list[Reader]:
    """Without the blocks that lie before the window, which may be gone. FlashInfer counts back from the end."""
    return [_reader(span, span.window_blocks, first_seen(span, window) // BLOCK_TOKENS) for span in spans]


def _reader(span: BatchSpan, blocks: Sequence[int], skipped_blocks: int) -> Reader:
    tokens = span.first_position + span.rows - skipped_blocks * BLOCK_TOKENS
    return Reader(span.rows, blocks[skipped_blocks:], tokens)


def page_table(readers: Sequence[Reader], scratch_block: int, size: int = 0) -> PageTable:
    """A graph has a fixed number of readers, `size`. Those that it lacks have no rows."""
    padding = [Reader(0, (scratch_block,), 1)] * (size - len(readers))
    readers = [*readers, *padding]
    pages = [reader.blocks[: blocks_for(reader.tokens)] for reader in readers]
    return PageTable(
        row_starts=np.cumsum([0, *(reader.rows for reader in readers)], dtype=np.int32),
        page_starts=np.cumsum([0, *map(len, pages)], dtype=np.int32),
        pages=np.fromiter(chain.from_iterable(pages), np.int32),
        last_page_tokens=np.array(
            [(reader.tokens - 1) % BLOCK_TOKENS + 1 for reader in readers],
            np.int32,
        ),
    )


def groups_of(spans: Sequence[BatchSpan]) -> Iterator[SharedPrefixGroup]:
    """A span joins the group before it if that saves reading, even though the shared prefix may get shorter."""
    group = SharedPrefixGroup(spans[:1], 0)
    for span in spans[1:]:
        leader = group.spans[0]
        # Only whole blocks that lie before every row, since the shared level has no causal mask.
        so_far = group.blocks or leader.first_position // BLOCK_TOKENS
        most = min(so_far, span.first_position // BLOCK_TOKENS)
        joined = SharedPrefixGroup([*group.spans, span], _common_length(leader.blocks, span.blocks, most))
        if joined.saved_tokens > group.saved_tokens:
            group = joined
        else:
            yield group
            group = SharedPrefixGroup([span], 0)
    yield group


def cascade_of(groups: Sequence[SharedPrefixGroup], scratch_block: int) -> Cascade:
    shared: list[Reader] = []
    is_shared: list[bool] = []
    for group in groups:
        rows = sum(span.rows for span in group.spans)
        if group.blocks:
            shared.append(Reader(rows, group.spans[0].blocks, group.blocks * BLOCK_TOKENS))
        else:
            # Every row must be in the level, so neighbours that share nothing read one token of
            # junk together.
            follows_unshared = is_shared and not is_shared[-1]
            earlier = shared.pop().rows if follows_unshared else 0
            shared.append(Reader(earlier + rows, (scratch_block,), 1))
        is_shared += [group.blocks > 0] * rows
    own = [reader for group in groups for reader in readers_of(group.spans, group.blocks)]
    return Cascade(shared, own, np.array(is_shared))


def _common_length(first: Sequence[int], second: Sequence[int], most: int) -> int:
    if most == 0 or first[0] != second[0]:
        return 0
    if first[:most] == second[:most]:
        return most
    return next(index for index in range(most) if first[index] != second[index])
