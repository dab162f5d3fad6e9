"""Decides which tokens each step computes, and which requests wait."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence, Span

if TYPE_CHECKING:
    from lorakit.lora.memory import AdapterMemory


@dataclass
class _Plan:
    tokens_left: int
    scores_left: int
    images: ImageEncoder
    spans: list[Span] = field(default_factory=list)

    def add(self, sequence: Sequence) -> None:
        """Give the sequence as long a span as the budgets allow."""
        start = sequence.computed
        stop = min(len(sequence.tokens), start + self.tokens_left)
        first_logit = sequence.first_logit_position
        scores_prompt = first_logit < len(sequence.tokens) - 1
        if scores_prompt:
            stop = min(stop, first_logit + self.scores_left)
        if sequence.images and stop > start:
            stop = self.images.reach(sequence, start, stop)
        if scores_prompt:
            self.scores_left -= max(0, stop - first_logit)
        if stop > start:
            self.tokens_left -= stop - start
            self.spans.append(Span(sequence, start, stop))


class Scheduler:
    """First come, first served, whatever the adapter. `max_scored_tokens` bounds a step's prompt logits."""

    def __init__(
        self,
        paging: CacheManager,
        adapters: AdapterMemory,
        images: ImageEncoder,
        reporter: Reporter,
        max_batch_tokens: int,
        max_scored_tokens: int,
    ) -> None:
        self.paging = paging
        self.pool = paging.pool
        self.adapters = adapters
        self.images = images
        self.awaiting_adapter: list[Sequence] = []  # as of the last schedule
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.preemptions = 0
        self._reporter = reporter
        self._max_batch_tokens = max_batch_tokens
        self._max_scored_tokens = max_scored_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.paging.release(sequence)
        self.images.release(sequence)

    def schedule(self) -> list[Span]:
        for sequence in list(self.running):
            self._grow(sequence)
        plan = _Plan(self._max_batch_tokens, self._max_scored_tokens, self.images)
        # Decoding goes first, so that a long prompt slows its neighbours and never stops them.
        prefilling = []
        for sequence in self.running:
            if len(sequence.tokens) - sequence.computed == 1:
                plan.add(sequence)
            else:
                prefilling.append(sequence)
        # A short prompt that is next in line need not wait for all of a long one.
        next_length = len(next(iter(self.waiting)).tokens) if self.waiting else 0
        reserved = next_length if next_length <= plan.tokens_left // 2 else 0
        plan.tokens_left -= reserved
        for sequence in prefilling:
            plan.add(sequence)
        plan.tokens_left += reserved
        self.awaiting_adapter = []
        if self.waiting:
            self._admit_waiting(plan)
        return plan.spans

    def _grow(self, sequence: Sequence) -> None:
        """Find a block for a sequence's newest token, at the cost of the newest sequences if need be."""
        while sequence in self.running and not self.paging.grow(sequence, len(sequence.tokens)):
            self._preempt(next(reversed(self.running)), sequence)

    def _preempt(self, sequence: Sequence, needy: Sequence) -> None:
        self._reporter.preempted(sequence, needy)
        self.remove(sequence)
        sequence.queued_at = time.perf_counter()
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _admit_waiting(self, plan: _Plan) -> None:
        coming = {self._next_key(sequence) for sequence in self.running}
        admitted = []
        for sequence in self.waiting:
            if plan.tokens_left == 0 or plan.scores_left == 0:
                break
            state = self.adapters.activate(sequence.lease) if sequence.lease else "ready"
            if state == "full":
                break  # its turn comes when those running have ended, so nothing may overtake it
            if state == "loading":
                self.awaiting_adapter.append(sequence)
                continue
            reusable = self.paging.reusable_keys(sequence)
            hits = self.pool.find(reusable)
            if len(hits) < len(reusable) and reusable[len(hits)] in coming:
                continue  # another sequence is computing its next block, and waiting is cheaper than repeating
            if not (self.images.has_room(sequence, self.running) and self.paging.start(sequence, hits)):
                break  # smaller requests may not overtake it, or it could starve
            self._start(sequence)
            admitted.append(sequence)
            coming.add(self._next_key(sequence))
            plan.add(sequence)
        for sequence in admitted:
            del self.waiting[sequence]

    def _start(self, sequence: Sequence) -> None:
        sequence.reused_tokens = sequence.computed
        self._reporter.admitted(sequence, self.paging.prefix_caching)
        self.images.admit(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running[sequence] = None

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the next block that the sequence will publish, if all of its tokens are known."""
        keys, index = self.paging.keys(sequence), sequence.computed // BLOCK_TOKENS
        return keys[index] if index < len(keys) else None
