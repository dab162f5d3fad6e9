"""Gives sequences their blocks from a pool, and shares the full ones through the prefix cache."""

from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.engine.cache.blocks import BlockPool, Label, block_key, root_key
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence


class CacheManager:
    def __init__(self, pool: BlockPool, reporter: Reporter, prefix_caching: bool) -> None:
        self.pool = pool
        self.prefix_caching = prefix_caching
        self._reporter = reporter

    def keys(self, sequence: Sequence) -> list[bytes]:
        """A key for each full block of tokens, hashed once. There are none without prefix caching."""
        keys = sequence.block_keys
        while self.prefix_caching and (start := len(keys) * BLOCK_TOKENS) + BLOCK_TOKENS <= len(sequence.tokens):
            stop, lease = start + BLOCK_TOKENS, sequence.lease
            adapter = (lease.digest, sequence.adapter_start) if lease and sequence.adapter_start < stop else None
            parent = keys[-1] if keys else root_key(sequence.sampling.cache_salt, sequence.long_rope)
            images = sequence.images.key_of(start, stop) if sequence.images else b""
            keys.append(block_key(parent, sequence.tokens[start:stop], adapter, images))
        return keys

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        return self.keys(sequence)[: sequence.first_logit_position // BLOCK_TOKENS]

    def start(self, sequence: Sequence, hits: list[int]) -> bool:
        """Give a sequence that has no blocks its hits, and new ones for the rest of its tokens, if they fit."""
        if started := self._acquire(sequence, hits, blocks_for(len(sequence.tokens)) - len(hits)):
            sequence.computed = len(hits) * BLOCK_TOKENS
        return started

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = blocks_for(tokens) - len(sequence.blocks)
        return missing <= 0 or self._acquire(sequence, [], missing)

    def commit(self, sequence: Sequence, stop: int) -> None:
        """The tokens up to `stop` are computed. Publish the blocks that they filled, and free those of drafts."""
        first, sequence.computed = sequence.computed // BLOCK_TOKENS, stop
        for index in range(first, stop // BLOCK_TOKENS) if self.prefix_caching else ():
            label = Label(self.keys(sequence)[index], sequence.id, sequence.adapter_name, index)
            sequence.blocks[index] = self.pool.publish(sequence.blocks[index], label)
        self._keep(sequence, blocks_for(len(sequence.tokens)))

    def release(self, sequence: Sequence) -> None:
        self._keep(sequence, 0)
        sequence.computed = 0

    def _keep(self, sequence: Sequence, blocks: int) -> None:
        self.pool.release(sequence.blocks[blocks:])
        del sequence.blocks[blocks:]

    def _acquire(self, sequence: Sequence, hits: list[int], new_blocks: int) -> bool:
        acquired = self.pool.acquire(hits, new_blocks)
        if acquired:
            sequence.blocks += acquired[0]
            self._reporter.evicted(acquired[1], "full", sequence)
        return acquired is not None
