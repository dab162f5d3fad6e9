"""What the cache and the rest of the engine tell each other. Positions and lengths are in tokens."""

from typing import NamedTuple

from lorakit.base.events import GroupName


class CachePlan(NamedTuple):
    """How much there is to hand out. A model without windows or without state has none of those."""

    blocks: int
    window_blocks: int = 0
    state_slots: int = 0
    window: int = 0
    span_tokens: int = 0  # the most that one step computes
    is_resident: bool = False  # whether its memory is taken even while it is unused


class CachedBlock(NamedTuple):
    """A block that the prefix cache can find: which positions it holds, and who computed them.

    A snapshot has the record of the block at whose end it was taken.
    """

    key: bytes
    request_id: str
    adapter: str | None
    start: int
    stop: int


class PrefixMatch(NamedTuple):
    """How much of the start of a sequence is cached. It holds until the cache next changes."""

    blocks: list[int]
    cached_tokens: int
    matched_tokens: int  # what would be cached if no window or snapshot were needed
    reusable_tokens: int  # the most that could have been cached
    missed_key: bytes | None  # of the first block that could have been cached and was not
    lacking: GroupName | None  # what keeps `cached_tokens` under `matched_tokens`
    awaited_keys: list[bytes]  # whoever computes one of these blocks next may lengthen the hit


class PoolUsage(NamedTuple):
    """In blocks, or in slots of state."""

    in_use: int = 0
    cached: int = 0  # unused, but still findable
    total: int = 0
    evicted: int = 0  # since the engine started

    @property
    def held(self) -> int:
        return self.in_use + self.cached


class CacheUsage(NamedTuple):
    blocks: PoolUsage
    window_blocks: PoolUsage
    state_slots: PoolUsage
