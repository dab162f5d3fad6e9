"""The books of the K/V pool: which blocks are in use, and which prefix each one holds."""

import hashlib
from array import array
from collections import OrderedDict
from typing import NamedTuple


def root_key(salt: str | None, long_rope: bool) -> bytes:
    """Each field is tagged and of a fixed length, so that no value of one can pass for another."""
    key = hashlib.sha256(b"root" + bytes([long_rope]))
    if salt is not None:
        key.update(b"salt" + hashlib.sha256(salt.encode()).digest())
    return key.digest()


def block_key(parent: bytes, tokens: list[int], adapter: tuple[bytes, int] | None, images: bytes = b"") -> bytes:
    """`adapter` is a digest and the position from which it acts, for a block that it touches."""
    key = hashlib.sha256(b"block" + parent + b"tokens" + array("I", tokens).tobytes())
    if adapter is not None:
        key.update(b"adapter" + adapter[0] + adapter[1].to_bytes(8))
    if images:
        key.update(b"images" + hashlib.sha256(images).digest())
    return key.digest()


class Label(NamedTuple):
    """What a published block holds, and who computed it."""

    key: bytes
    request_id: str
    adapter: str | None
    depth: int  # how many blocks come before it


class BlockPool:
    """A block is in use, idle (unused but still findable by its key), or free. Every method is O(1) a block."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first to be evicted comes first
        self._free: list[int] = []
        self._touched = 0  # blocks from here on were never used, and cost no resident memory
        self._block_of: dict[bytes, int] = {}
        self._labels: dict[int, Label] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def find(self, keys: list[bytes]) -> list[int]:
        """The blocks of the longest cached run at the start of `keys`."""
        found = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            found.append(block)
        return found

    def acquire(self, hits: list[int], new_blocks: int) -> tuple[list[int], list[Label]] | None:
        """The hits and then that many new blocks, and what they evicted. None if they do not fit."""
        if self.in_use + sum(block in self._idle for block in hits) + new_blocks > self.capacity:
            return None
        for block in hits:  # first, or making room could evict them
            self._pin(block)
        evicted: list[Label] = []
        return hits + [self._allocate(evicted) for _ in range(new_blocks)], evicted

    def release(self, blocks: list[int]) -> None:
        # Tails become idle first and so are evicted first: a tail is useless without its head.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._labels:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, label: Label) -> int:
        """Make a full block findable. If its twin already is, the caller gets that to hold instead."""
        twin = self._block_of.setdefault(label.key, block)
        self._labels.setdefault(twin, label)
        if twin != block:
            self._pin(twin)
            self.release([block])
        return twin

    def forget(self) -> list[Label]:
        """Make every block unfindable. Those in use stay with their users."""
        forgotten = list(self._labels.values())
        self._free.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._labels.clear()
        if not self._users:
            self._free, self._touched = [], 0
        return forgotten

    def _pin(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def _allocate(self, evicted: list[Label]) -> int:
        if self._free:
            block = self._free.pop()
        elif self._touched < self.capacity:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            evicted.append(self._labels.pop(block))
            del self._block_of[evicted[-1].key]
            self.evictions += 1
        self._users[block] = 1
        return block
