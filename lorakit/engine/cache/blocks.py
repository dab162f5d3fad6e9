"""A cache's accounts: which blocks or slots are in use, and which prefix each one holds."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import islice

from lorakit.engine.cache.records import CachedBlock, PoolUsage

_MOST_COMPARED = 512  # blocks, to find one that few wait for. That is two windows of 4,096 tokens


class BlockPool:
    """A block is in use, idle (unused, but still findable by its key) or free.

    An *expendable* block is one that few will look for. Once more than `most_expendable` of those
    are idle, they are used again before any other, and even before memory that is still untouched.
    Otherwise the oldest idle block is evicted, but one whose key is `awaited` only if no other is left.

    On average, every method takes constant time for each block that it is given.
    """

    def __init__(self, capacity: int, most_expendable: int = 0, awaited: Mapping[bytes, int] | None = None) -> None:
        self.capacity = capacity
        self.evicted: list[CachedBlock] = []  # for want of room, until its owner has reported them
        self._evictions = 0
        self._most_expendable = most_expendable
        self._expendable: set[int] = set()
        self._idle_expendable: OrderedDict[int, None] = OrderedDict()
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # in the order of eviction
        self._awaited = {} if awaited is None else awaited  # by how many sequences
        self._spared: OrderedDict[int, None] = OrderedDict()  # idle too, but awaited when last looked at
        self._free: list[int] = []
        self._first_untouched = 0  # blocks from here on were never used, so they cost no memory
        self._block_by_key: dict[bytes, int] = {}
        self._contents: dict[int, CachedBlock] = {}

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def spared(self) -> int:
        return len(self._spared)

    def usage(self) -> PoolUsage:
        return PoolUsage(self.in_use, len(self._idle) + len(self._spared), self.capacity, self._evictions)

    def get(self, key: bytes) -> int | None:
        return self._block_by_key.get(key)

    def find(self, keys: list[bytes]) -> list[int]:
        """The blocks of the longest cached run at the start of `keys`."""
        found = []
        for key in keys:
            block = self._block_by_key.get(key)
            if block is None:
                break
            found.append(block)
        return found

    def has_room(self, hits: list[int], new_blocks: int) -> bool:
        idle_hits = sum(block not in self._ref_counts for block in hits) if hits else 0
        return len(self._ref_counts) + idle_hits + new_blocks <= self.capacity

    def acquire(self, hits: list[int], new_blocks: int) -> list[int]:
        """Take the hits and then that many new blocks. There must be room."""
        for block in hits:  # first, or making room could evict them
            self._pin(block)
        return hits + [self._allocate() for _ in range(new_blocks)]

    def release(self, blocks: list[int]) -> None:
        # Tails become idle first and so are evicted first: a tail is useless without its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            del self._ref_counts[block]
            if block not in self._contents:
                self._free.append(block)
            elif block in self._expendable:
                self._idle[block] = None
                self._idle_expendable[block] = None
            elif self._awaited and self._waiters(block):
                self._spared[block] = None
            else:
                self._idle[block] = None

    def publish(self, block: int, contents: CachedBlock, is_expendable: bool = False) -> int:
        """Make a full block findable, and return the block that the caller holds from now on.

        That is another one if the same contents were published before.
        """
        published = self._block_by_key.setdefault(contents.key, block)
        self._contents.setdefault(published, contents)
        if published != block:
            self._pin(published)
            self.release([block])
            if not is_expendable:
                self.favor([published])
        elif is_expendable:
            self._expendable.add(block)
        return published

    def favor(self, blocks: list[int]) -> None:
        """They are no longer expendable."""
        for block in blocks:
            self._expendable.discard(block)
            self._idle_expendable.pop(block, None)

    def forget(self) -> list[CachedBlock]:
        """Make every block unfindable. Those in use stay with their users."""
        forgotten = list(self._contents.values())
        self._free += [*self._spared, *self._idle]
        self._idle.clear()
        self._spared.clear()
        self._expendable.clear()
        self._idle_expendable.clear()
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
            if block is not None and block not in self._ref_counts:
                forgotten.append(self._unpublish(block))
                self._free.append(block)
        return forgotten

    def _pin(self, block: int) -> None:
        self._leave_queues(block)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def _allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif len(self._idle_expendable) > self._most_expendable:
            block = next(iter(self._idle_expendable))
            self._unpublish(block)
        elif self._first_untouched < self.capacity:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block = self._next_to_evict()
            self.evicted.append(self._unpublish(block))
            self._evictions += 1
        self._ref_counts[block] = 1
        return block

    def _next_to_evict(self) -> int:
        while self._spared and not self._waiters(block := next(iter(self._spared))):
            self._idle[block] = self._spared.pop(block)
        while self._idle:
            block = next(iter(self._idle))
            if not self._waiters(block):
                return block
            self._spared[block] = self._idle.pop(block)
        return min(islice(self._spared, _MOST_COMPARED), key=self._waiters)

    def _waiters(self, block: int) -> int:
        return self._awaited.get(self._contents[block].key, 0)

    def _leave_queues(self, block: int) -> None:
        self._idle.pop(block, None)
        self._spared.pop(block, None)
        self._idle_expendable.pop(block, None)

    def _unpublish(self, block: int) -> CachedBlock:
        """It must be idle, and is then neither that nor free."""
        self._leave_queues(block)
        self._expendable.discard(block)
        contents = self._contents.pop(block)
        del self._block_by_key[contents.key]
        return contents
