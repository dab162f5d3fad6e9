"""What the manager needs of a memory that holds only the recent past: a window, or a state."""

from typing import Protocol

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.events import GroupName
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.records import CachedBlock
from lorakit.engine.sequence import Sequence

# What two questions on one document do not share is mostly within this of the prompt's end.
QUESTION_TOKENS = 512


class CacheGroup(Protocol):
    """`hit_blocks` is None for a running sequence, and otherwise the length of its hit."""

    name: GroupName
    pool: BlockPool

    def longest_hit(self, keys: list[bytes], most_blocks: int) -> int:
        """The last edge up to `most_blocks` that a sequence with these keys could resume from."""

    def has_room(self, sequence: Sequence, length: int, hit_blocks: int | None) -> bool: ...

    def reserve(self, sequence: Sequence, length: int, hit_blocks: int | None) -> None:
        """After `has_room` has said yes."""

    def commit(self, sequence: Sequence, length: int) -> None:
        """Before `sequence.computed` becomes `length`."""

    def release(self, sequence: Sequence) -> None: ...


def contents_of(sequence: Sequence, index: int) -> CachedBlock:
    """The record of a sequence's full block, or of the snapshot at that block's end."""
    start = index * BLOCK_TOKENS
    key = sequence.block_keys[index]
    return CachedBlock(key, sequence.id, sequence.adapter_name, start, start + BLOCK_TOKENS)
