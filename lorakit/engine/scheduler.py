"""Decides which tokens each step computes, and which requests wait."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.cache.records import PrefixMatch
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence, Span

if TYPE_CHECKING:
    from lorakit.lora.memory import AdapterMemory


@dataclass
class _StepPlan:
    """The spans of one step so far, and what is left of its budgets."""

    tokens_left: int
    prompt_logits_left: int
    cache_manager: CacheManager
    image_encoder: ImageEncoder
    spans: list[Span] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.tokens_left <= 0 or self.prompt_logits_left <= 0

    def add(self, sequence: Sequence) -> None:
        """Give the sequence as long a span as the budgets allow, which may be none."""
        start = sequence.computed
        stop = min(len(sequence.tokens), start + self.tokens_left)
        first_logit = sequence.first_logit_position
        scores_prompt = first_logit < len(sequence.tokens) - 1
        if scores_prompt:
            stop = min(stop, first_logit + self.prompt_logits_left)
        if stop > start + 1:
            stop = self.cache_manager.reach(sequence, start, stop)
        if sequence.images and stop > start:
            stop = self.image_encoder.reach(sequence, start, stop)
        if scores_prompt:
            self.prompt_logits_left -= max(0, stop - first_logit)
        if stop > start:
            self.tokens_left -= stop - start
            self.spans.append(Span(sequence, start, stop))


class Scheduler:
    """First come, first served, whatever the adapter.

    A step computes at most `max_batch_tokens` tokens. At most `max_prompt_logits` of them are
    prompt tokens to be scored, since each of those takes a whole row of logits.
    """

    def __init__(
        self,
        cache_manager: CacheManager,
        adapter_memory: AdapterMemory,
        image_encoder: ImageEncoder,
        reporter: Reporter,
        max_batch_tokens: int,
        max_prompt_logits: int,
    ) -> None:
        self.cache_manager = cache_manager
        self.adapter_memory = adapter_memory
        self.image_encoder = image_encoder
        # These two are ordered sets. A sequence runs while it holds blocks.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.awaiting_adapter: list[Sequence] = []  # as of the last step
        self.preemptions = 0
        self._reporter = reporter
        self.max_batch_tokens = max_batch_tokens
        self._max_prompt_logits = max_prompt_logits

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.cache_manager.expect(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.cache_manager.release(sequence)
        self.image_encoder.release(sequence)

    def schedule(self) -> list[Span]:
        """The spans of the next step. The cache has room for each."""
        for sequence in list(self.running):
            self._reserve_or_preempt(sequence)
        plan = _StepPlan(self.max_batch_tokens, self._max_prompt_logits, self.cache_manager, self.image_encoder)
        self._plan_running(plan)
        self.awaiting_adapter = []
        if self.waiting:
            self._plan_waiting(plan)
        return plan.spans

    def _reserve_or_preempt(self, sequence: Sequence) -> None:
        """Find room for a sequence's last token. The newest sequences may lose theirs."""
        while sequence in self.running:
            if self.cache_manager.reserve(sequence, len(sequence.tokens)):
                return
            newest = next(reversed(self.running))
            self._preempt(newest, in_favor_of=sequence)

    def _preempt(self, sequence: Sequence, in_favor_of: Sequence) -> None:
        self._reporter.preempted(sequence, in_favor_of)
        self.remove(sequence)
        sequence.queued_at = time.perf_counter()
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _plan_running(self, plan: _StepPlan) -> None:
        # Decoding goes first, so that a long prompt slows its neighbours and never stops them.
        prefilling = []
        for sequence in self.running:
            if len(sequence.tokens) - sequence.computed == 1:
                plan.add(sequence)
            else:
                prefilling.append(sequence)
        if not prefilling:
            return
        held_back = self._tokens_for_next_in_line(plan)
        plan.tokens_left -= held_back
        for sequence in prefilling:
            plan.add(sequence)
        plan.tokens_left += held_back

    def _tokens_for_next_in_line(self, plan: _StepPlan) -> int:
        """A short prompt at the head of the queue need not wait for all of a long one."""
        if not self.waiting:
            return 0
        length = len(next(iter(self.waiting)).tokens)
        return length if length <= plan.tokens_left // 2 else 0

    def _plan_waiting(self, plan: _StepPlan) -> None:
        cache_manager = self.cache_manager
        keys_in_progress = {cache_manager.next_key(sequence) for sequence in self.running}
        admitted = []
        for sequence in self.waiting:
            if plan.is_full:
                break
            adapter_state = self.adapter_memory.activate(sequence.lease) if sequence.lease else "ready"
            if adapter_state == "full":
                break  # its turn comes when those running have ended, so nothing may overtake it
            if adapter_state == "loading":
                self.awaiting_adapter.append(sequence)
                continue
            prefix = cache_manager.match(sequence)
            if not keys_in_progress.isdisjoint(prefix.awaited_keys):
                continue  # waiting for another sequence's work is cheaper than repeating it
            if not self._admit(sequence, prefix):
                break  # smaller requests may not overtake it, or it could starve
            admitted.append(sequence)
            keys_in_progress.add(cache_manager.next_key(sequence))
            plan.add(sequence)
        for sequence in admitted:
            del self.waiting[sequence]

    def _admit(self, sequence: Sequence, prefix: PrefixMatch) -> bool:
        """Start to run the sequence, if there is room for its images and all of its tokens."""
        if not self.image_encoder.has_room(sequence, self.running):
            return False
        if not self.cache_manager.reserve(sequence, len(sequence.tokens), prefix):
            return False
        self._reporter.admitted(sequence, prefix, self.cache_manager.prefix_caching)
        self.image_encoder.admit(sequence)
        sequence.reused_tokens = prefix.cached_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = prefix.cached_tokens
        self.running[sequence] = None
        return True
