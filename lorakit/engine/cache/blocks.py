"""The KV cache's accounts: which blocks are in use, and which prefix each one holds."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from lorakit.engine.cache.records import CachedBlock


class Allocation(NamedTuple):
    blocks: list[int]
    evicted: list[CachedBlock]


class BlockPool:
    """A block is in use, idle (unused, but still findable by its key) or free.

    Every method takes constant time for each block that it is given.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # in the order of eviction
        self._free: list[int] = []
        self._first_untouched = 0  # blocks from here on were never used, so they cost no memory
        self._block_by_key: dict[bytes, int] = {}
        self._contents: dict[int, CachedBlock] = {}

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def find(self, keys: list[bytes]) -> list[int]:
        """The blocks of the longest cached run at the start of `keys`."""
        found = []
        for key in keys:
            block = self._block_by_key.get(key)
            if block is None:
                break
            found.append(block)
        return found

    def acquire(self, hits: list[int], new_blocks: int) -> Allocation | None:
        """Take the hits and then that many new blocks. If they do not fit, take nothing."""
        idle_hits = sum(block in self._idle for block in hits)
        if self.in_use + idle_hits + new_blocks > self.capacity:
            return None
        for block in hits:  # first, or making room could evict them
            self._pin(block)
        evicted: list[CachedBlock] = []
        allocated = [self._allocate(evicted) for _ in range(new_blocks)]
        return Allocation(hits + allocated, evicted)

    def release(self, blocks: list[int]) -> None:
        # Tails become idle first and so are evicted first: a tail is useless without its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            del self._ref_counts[block]
            if block in self._contents:
                self._idle[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, contents: CachedBlock) -> int:
        """Make a full block findable, and return the block that the caller holds from now on.

        That is another one if the same contents were published before.
        """
        published = self._block_by_key.setdefault(contents.key, block)
        self._contents.setdefault(published, contents)
        if published != block:
            self._pin(published)
            self.release([block])
        return published

    def forget(self) -> list[CachedBlock]:
        """Make every block unfindable. Those in use stay with their users."""
        forgotten = list(self._contents.values())
        self._free.extend(self._idle)
        self._idle.clear()
        self._block_by_key.clear()
        self._contents.clear()
        if not self._ref_counts:
            self._free = []
            self._first_untouched = 0
        return forgotten

    def forget_idle(self, keys: Iterable[bytes]) -> list[CachedBlock]:
        """Free the unused blocks that have these keys."""
        forgotten = []
        for key in keys:
            block = self._block_by_key.get(key)
            if block is not None and block in self._idle:
                del self._idle[block]
                del self._block_by_key[key]
                forgotten.append(self._contents.pop(block))
                self._free.append(block)
        return forgotten

    def _pin(self, block: int) -> None:
        self._idle.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def _allocate(self, evicted: list[CachedBlock]) -> int:
        if self._free:
            block = self._free.pop()
        elif self._first_untouched < self.capacity:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            contents = self._contents.pop(block)
            del self._block_by_key[contents.key]
            evicted.append(contents)
            self.evictions += 1
        self._ref_counts[block] = 1
        return block
