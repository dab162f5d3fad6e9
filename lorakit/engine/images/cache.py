"""Encoded tiles: pinned while a request needs them, then kept until their memory is needed."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class CachedTile:
    key: bytes
    request_id: str  # of the request that first needed it
    adapter: str | None
    value: Any = None  # None until it is encoded
    error: str | None = None  # why it could not be
    nbytes: int = 0
    users: int = 0


class ImageCache:
    """What is pinned counts towards the limit, and may exceed it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.pinned = 0
        self.evictions = 0
        self._entries: dict[bytes, CachedTile] = {}
        self._idle: OrderedDict[CachedTile, None] = OrderedDict()  # the least recently used comes first

    def find(self, key: bytes) -> CachedTile | None:
        return self._entries.get(key)

    def pin(self, entry: CachedTile) -> CachedTile:
        self._entries[entry.key] = entry
        self._idle.pop(entry, None)
        if entry.users == 0:
            self.pinned += 1
        entry.users += 1
        return entry

    def fill(self, entry: CachedTile, value: Any, nbytes: int) -> None:
        entry.value = value
        entry.nbytes = nbytes
        self.nbytes += nbytes

    def unpin(self, entry: CachedTile) -> None:
        entry.users -= 1
        if entry.users > 0:
            return
        self.pinned -= 1
        if entry.value is not None and self.find(entry.key) is entry:
            self._idle[entry] = None
        else:
            self._drop(entry)

    def shrink(self) -> list[CachedTile]:
        """Evict until the limit holds, or only pinned entries are left."""
        evicted = []
        while self.nbytes > self.limit and self._idle:
            oldest = next(iter(self._idle))
            evicted.append(self._drop(oldest))
        self.evictions += len(evicted)
        return evicted

    def forget(self) -> list[CachedTile]:
        """Make every entry unfindable. Those that are pinned stay with their users."""
        forgotten = [self._drop(entry) for entry in list(self._idle)]
        self._entries.clear()
        return forgotten

    def _drop(self, entry: CachedTile) -> CachedTile:
        self._idle.pop(entry, None)
        if self.find(entry.key) is entry:
            del self._entries[entry.key]
        self.nbytes -= entry.nbytes
        entry.value = None
        return entry
