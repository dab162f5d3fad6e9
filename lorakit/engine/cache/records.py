"""What the cache tells the rest of the engine. Positions and lengths are in tokens."""

from typing import NamedTuple


class CachedBlock(NamedTuple):
    """A block that the prefix cache can find: which positions it holds, and who computed them."""

    key: bytes
    request_id: str
    adapter: str | None
    start: int
    stop: int


class PrefixMatch(NamedTuple):
    """How much of the start of a sequence is cached. It holds until the cache next changes."""

    blocks: list[int]
    cached_tokens: int
    reusable_tokens: int  # the most that could have been cached
    missed_key: bytes | None  # of the first block that could have been cached and was not


class CacheUsage(NamedTuple):
    blocks_in_use: int
    blocks_cached: int  # unused, but still findable
    blocks_total: int
    blocks_evicted: int  # since the engine started
    tokens_held: int  # what the blocks in use and the cached ones have room for
