"""The engine's one way to the caches. Its callers count in tokens, and it counts in blocks."""

from collections.abc import Collection

from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.base.events import GroupName
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.branches import Branches
from lorakit.engine.cache.group import CacheGroup, contents_of
from lorakit.engine.cache.keys import block_key, root_key
from lorakit.engine.cache.records import CachePlan, CacheUsage, PoolUsage, PrefixMatch
from lorakit.engine.cache.state import StateCache
from lorakit.engine.cache.windows import WindowCache
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence, Span


class CacheManager:
    """Gives sequences their blocks and their state, and shares both through the prefix cache.

    A sequence is admitted with `match` and `reserve`. Each step then calls `reserve` and
    `assign_state` before it computes and `commit` afterwards, until `release`. Nothing else changes
    a sequence's `blocks`, `window_blocks`, `block_keys` or `computed`.

    Every token has a place in `blocks`, even in a model that has no layer with full attention. Those
    then take no memory, and only record which prefixes were computed.
    """

    def __init__(self, plan: CachePlan, prefix_caching: bool, reporter: Reporter) -> None:
        self.prefix_caching = prefix_caching
        self._pool = BlockPool(plan.blocks)
        self._branches = Branches()
        self._state = StateCache(plan, prefix_caching, self._branches) if plan.state_slots else None
        self._windows = WindowCache(plan, prefix_caching, self._branches) if plan.window else None
        self._groups: list[CacheGroup] = [group for group in (self._state, self._windows) if group]
        self._pools: dict[GroupName, BlockPool] = {"kv": self._pool}
        self._pools |= {group.name: group.pool for group in self._groups}
        self._reporter = reporter

    def expect(self, sequence: Sequence) -> None:
        """Note a sequence that waits, so that those ahead of it keep what it can resume from."""
        if self._groups:
            self._branches.expect(sequence, self._reusable_keys(sequence))

    def match(self, sequence: Sequence) -> PrefixMatch:
        """Look up the start of a sequence, and change nothing."""
        keys = self._reusable_keys(sequence)
        found = self._pool.find(keys)
        hit_blocks, lacking = self._longest_hit(keys, len(found))
        return PrefixMatch(
            blocks=found[:hit_blocks],
            cached_tokens=hit_blocks * BLOCK_TOKENS,
            matched_tokens=len(found) * BLOCK_TOKENS,
            reusable_tokens=sequence.first_output_position // BLOCK_TOKENS * BLOCK_TOKENS,
            missed_key=keys[len(found)] if len(found) < len(keys) else None,
            lacking=lacking,
            awaited_keys=keys[hit_blocks : len(found) + 1],
        )

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key that the sequence will publish next, if it has all the tokens of that block."""
        keys = self._keys(sequence)
        index = sequence.computed // BLOCK_TOKENS
        return keys[index] if index < len(keys) else None

    def reserve(self, sequence: Sequence, length: int, prefix: PrefixMatch | None = None) -> bool:
        """Make room for the sequence's first `length` tokens, or change nothing and return False.

        A sequence that holds no blocks yet starts from the `prefix` that `match` has just found.
        Windowed layers get room for one span at a time. Tokens beyond the sequence's are guesses.
        """
        missing = blocks_for(length) - len(sequence.blocks)
        if missing <= 0 and not self._groups:
            return True
        hits = prefix.blocks if prefix else []
        hit_blocks = len(hits) if prefix else None
        new_blocks = max(0, missing - len(hits))
        if not self._pool.has_room(hits, new_blocks):
            return False
        if not all(group.has_room(sequence, length, hit_blocks) for group in self._groups):
            return False
        sequence.blocks += self._pool.acquire(hits, new_blocks)
        for group in self._groups:
            group.reserve(sequence, length, hit_blocks)
        if prefix:
            sequence.computed = prefix.cached_tokens
            self._branches.admit(sequence, prefix.matched_tokens // BLOCK_TOKENS)
        self._report_evictions(sequence)
        return True

    def reach(self, sequence: Sequence, start: int, stop: int) -> int:
        """How far a span can go.

        The runner cuts a span where an activated LoRA starts, but a batch cannot pass a state on.
        """
        if self._state and start < sequence.adapter_start < stop:
            return sequence.adapter_start
        return stop

    def assign_state(self, spans: list[Span]) -> list[Span]:
        """The spans that are about to run, each with its slots if the model has recurrent state."""
        if self._state is None:
            return spans
        assigned = []
        for span in spans:
            assigned.append(Span(span.sequence, span.start, span.stop, span.drafts, self._state.assign(span)))
            self._report_evictions(span.sequence)
        return assigned

    def commit(self, sequence: Sequence, length: int) -> None:
        """Record that the first `length` tokens are computed, and drop whatever lies beyond them.

        The blocks that they filled become findable, and those of rejected drafts are freed.
        """
        if self.prefix_caching:
            for index in range(sequence.computed // BLOCK_TOKENS, length // BLOCK_TOKENS):
                self._keys(sequence)  # hashes the block, which `contents_of` relies on
                sequence.blocks[index] = self._pool.publish(sequence.blocks[index], contents_of(sequence, index))
        for group in self._groups:
            group.commit(sequence, length)
        sequence.computed = length
        self._truncate(sequence, blocks_for(len(sequence.tokens)))

    def release(self, sequence: Sequence) -> None:
        """Take back all that it holds. What is findable stays so until its room is needed."""
        for group in self._groups:
            group.release(sequence)
        self._branches.forget(sequence)
        self._truncate(sequence, 0)
        sequence.computed = 0
        sequence.own_cache.contents = None

    def clear(self) -> None:
        """Forget every cached prefix. Running sequences keep what they hold."""
        for name, pool in self._pools.items():
            self._reporter.blocks_evicted(name, pool.forget(), "cleared", None)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.forget()

    def forget(self, keys: Collection[bytes]) -> None:
        """`clear`, for some blocks. Their memory is used again before any that is still untouched."""
        for name, pool in self._pools.items():
            forgotten = sorted(pool.forget_idle(keys), key=lambda block: block.request_id)
            self._reporter.blocks_evicted(name, forgotten, "cleared", None)

    def usage(self) -> CacheUsage:
        return CacheUsage(
            blocks=self._pool.usage(),
            window_blocks=self._windows.pool.usage() if self._windows else PoolUsage(),
            state_slots=self._state.pool.usage() if self._state else PoolUsage(),
        )

    def _longest_hit(self, keys: list[bytes], edge: int) -> tuple[int, GroupName | None]:
        """The last edge that every group can resume from, and the first group to ask for an earlier one."""
        lacking = None
        while True:
            proposed = edge
            for group in self._groups:
                edge = group.longest_hit(keys, edge)
                if edge < proposed:
                    lacking = lacking or group.name
            if edge == proposed:
                return edge, lacking

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        return self._keys(sequence)[: sequence.first_output_position // BLOCK_TOKENS]

    def _keys(self, sequence: Sequence) -> list[bytes]:
        """A key for each full block, hashed only once. There are none without prefix caching."""
        keys = sequence.block_keys
        if self.prefix_caching:
            for index in range(len(keys), len(sequence.tokens) // BLOCK_TOKENS):
                keys.append(_hash_block(sequence, index))
        return keys

    def _report_evictions(self, in_favor_of: Sequence) -> None:
        for name, pool in self._pools.items():
            if pool.evicted:
                self._reporter.blocks_evicted(name, pool.evicted, "full", in_favor_of)
                pool.evicted = []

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
