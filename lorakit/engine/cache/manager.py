"""The engine's one way to the KV cache. Its callers count in tokens, and it counts in blocks."""

from collections.abc import Iterable

from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.keys import block_key, root_key
from lorakit.engine.cache.records import CachedBlock, CacheUsage, PrefixMatch
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence


class CacheManager:
    """Gives sequences their blocks, and shares the full ones through the prefix cache.

    A sequence is admitted with `match` and `reserve`. Each step then calls `reserve` before it
    computes and `commit` afterwards, until `release`. Nothing else changes a sequence's `blocks`,
    `block_keys` or `computed`.
    """

    # Whether a step may compute more than it commits, as speculation does. Attention keeps each
    # position in a slot of its own, which the next step overwrites. A recurrent state could not.
    can_rewind = True

    def __init__(self, kv_cache_tokens: int, prefix_caching: bool, reporter: Reporter) -> None:
        self.prefix_caching = prefix_caching
        self._pool = BlockPool(blocks_for(kv_cache_tokens))
        self._reporter = reporter

    def match(self, sequence: Sequence) -> PrefixMatch:
        """Look up the start of a sequence, and change nothing."""
        reusable_blocks = sequence.first_output_position // BLOCK_TOKENS
        keys = self._keys(sequence)[:reusable_blocks]
        hits = self._pool.find(keys)
        return PrefixMatch(
            blocks=hits,
            cached_tokens=len(hits) * BLOCK_TOKENS,
            reusable_tokens=reusable_blocks * BLOCK_TOKENS,
            missed_key=keys[len(hits)] if len(hits) < len(keys) else None,
        )

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key that the sequence will publish next, if it has all the tokens of that block."""
        keys = self._keys(sequence)
        index = sequence.computed // BLOCK_TOKENS
        return keys[index] if index < len(keys) else None

    def reserve(self, sequence: Sequence, length: int, prefix: PrefixMatch | None = None) -> bool:
        """Make room for the sequence's first `length` tokens, or change nothing and return False.

        A sequence that holds no blocks yet can start from the `prefix` that `match` has just found.
        """
        missing = blocks_for(length) - len(sequence.blocks)
        if missing <= 0:
            return True
        hits = prefix.blocks if prefix else []
        allocation = self._pool.acquire(hits, missing - len(hits))
        if allocation is None:
            return False
        sequence.blocks += allocation.blocks
        if prefix:
            sequence.computed = prefix.cached_tokens
        if allocation.evicted:
            self._reporter.blocks_evicted(allocation.evicted, "full", sequence)
        return True

    def commit(self, sequence: Sequence, length: int) -> None:
        """Record that the first `length` tokens are computed, and drop whatever lies beyond them.

        The blocks that they filled become findable, and those of rejected drafts are freed.
        """
        full_before = sequence.computed // BLOCK_TOKENS
        sequence.computed = length
        if self.prefix_caching:
            for index in range(full_before, length // BLOCK_TOKENS):
                self._publish(sequence, index)
        self._truncate(sequence, blocks_for(len(sequence.tokens)))

    def release(self, sequence: Sequence) -> None:
        """Take back all of its blocks. The full ones stay findable until their room is needed."""
        self._truncate(sequence, 0)
        sequence.computed = 0
        sequence.own_cache.contents = None

    def clear(self) -> list[CachedBlock]:
        """Forget every cached prefix, and return its blocks. Running sequences keep theirs."""
        return self._pool.forget()

    def forget(self, keys: Iterable[bytes]) -> list[CachedBlock]:
        """`clear`, for some blocks. Their memory is used again before any that is still untouched."""
        return self._pool.forget_idle(keys)

    def usage(self) -> CacheUsage:
        pool = self._pool
        return CacheUsage(
            blocks_in_use=pool.in_use,
            blocks_cached=pool.idle,
            blocks_total=pool.capacity,
            blocks_evicted=pool.evictions,
            tokens_held=(pool.in_use + pool.idle) * BLOCK_TOKENS,
        )

    def _keys(self, sequence: Sequence) -> list[bytes]:
        """A key for each full block, hashed only once. There are none without prefix caching."""
        keys = sequence.block_keys
        if self.prefix_caching:
            for index in range(len(keys), len(sequence.tokens) // BLOCK_TOKENS):
                keys.append(_hash_block(sequence, index))
        return keys

    def _publish(self, sequence: Sequence, index: int) -> None:
        key = self._keys(sequence)[index]
        start = index * BLOCK_TOKENS
        contents = CachedBlock(key, sequence.id, sequence.adapter_name, start, start + BLOCK_TOKENS)
        sequence.blocks[index] = self._pool.publish(sequence.blocks[index], contents)

    def _truncate(self, sequence: Sequence, kept_blocks: int) -> None:
        if len(sequence.blocks) > kept_blocks:
            self._pool.release(sequence.blocks[kept_blocks:])
            del sequence.blocks[kept_blocks:]


def _hash_block(sequence: Sequence, index: int) -> bytes:
    """The blocks before it must have their keys already."""
    start = index * BLOCK_TOKENS
    stop = start + BLOCK_TOKENS
    if index == 0:
        parent = root_key(sequence.sampling.cache_salt, sequence.long_rope)
    else:
        parent = sequence.block_keys[index - 1]
    adapter = None
    if sequence.lease and sequence.adapter_start < stop:
        adapter = (sequence.lease.digest, sequence.adapter_start)
    images = sequence.images.key_of(start, stop) if sequence.images else b""
    return block_key(parent, sequence.tokens[start:stop], adapter, images)
