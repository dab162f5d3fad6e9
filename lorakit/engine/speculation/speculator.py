"""Lengthens a step's decoding spans with drafts, and learns from how many were accepted."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence, Span
from lorakit.engine.speculation.costs import DraftEstimate, StepCosts
from lorakit.engine.speculation.drafter import Drafter, DraftKind
from lorakit.models.traffic import WeightTraffic

_LONGEST_DRAFT = 15
_PRIOR_WEIGHT = 2.0  # in guesses
_DECAY_AFTER_A_DRAFT = 0.9
# Evidence fades while unused too, so a request whose guesses failed is tried again now and then.
_DECAY_WITHOUT_A_DRAFT = 0.98


@dataclass
class _AcceptanceRate:
    """How often one kind of guess has lately been right, for one sequence."""

    prior: float
    accepted: float = 0.0
    tried: float = 0.0

    def estimate(self) -> float:
        return (self.accepted + _PRIOR_WEIGHT * self.prior) / (self.tried + _PRIOR_WEIGHT)

    def update(self, decay: float, accepted: int = 0, tried: int = 0) -> None:
        self.accepted = decay * self.accepted + accepted
        self.tried = decay * self.tried + tried


@dataclass
class _AcceptanceRates:
    """A sequence's rate for each kind of guess."""

    by_kind: dict[int, _AcceptanceRate] = field(default_factory=dict)
    current: _AcceptanceRate = field(init=False)  # of the kind that this step would draft

    def select(self, kind: DraftKind) -> _AcceptanceRate:
        if kind.id not in self.by_kind:
            self.by_kind[kind.id] = _AcceptanceRate(kind.prior_acceptance)
        self.current = self.by_kind[kind.id]
        return self.current


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        cache_manager: CacheManager,
        reporter: Reporter,
        max_batch_tokens: int,
        fixed_length: int | None,
        image_token: int | None,
        traffic: WeightTraffic,
    ) -> None:
        self.drafter = drafter
        self.totals: dict[str | None, dict[str, int]] = {}  # by adapter
        self._cache_manager = cache_manager
        self._reporter = reporter
        self._max_batch_tokens = max_batch_tokens
        self._fixed_length = fixed_length
        self._image_token = image_token
        self._costs = StepCosts(drafter.round_cost, traffic.growth)
        self._rates: dict[Sequence, _AcceptanceRates] = defaultdict(_AcceptanceRates)
        self._drafting_seconds = 0.0

    def add_drafts(self, spans: list[Span]) -> list[Span]:
        """Drafts get only the rows and the blocks that the scheduler has left over."""
        lengths = {}
        for sequence, wanted in self._choose_lengths(spans).items():
            length = self._reserve(sequence, wanted)
            if length:
                lengths[sequence] = length
        if not lengths:
            return spans
        drafts = self._propose(lengths)
        return [span.with_drafts(drafts.get(span.sequence, [])) for span in spans]

    def observe_step(self, spans: list[Span], seconds: float) -> None:
        # A prompt's rows skip the head and read more of the cache, so they follow another curve.
        if all(span.is_decoding for span in spans):
            self._costs.observe_step(_count_rows(spans), seconds)

    def observe_acceptance(self, span: Span, accepted: int) -> None:
        sequence = span.sequence
        proposed = len(span.drafts)
        tried = min(accepted + 1, proposed)  # those after the first wrong one were never judged
        self._rates[sequence].current.update(_DECAY_AFTER_A_DRAFT, accepted, tried)
        # Blends share an entry, since there is no end to their weights.
        name = "blends" if isinstance(sequence.adapter, dict) else sequence.adapter
        totals = self.totals.setdefault(name, {"proposed": 0, "accepted": 0})
        totals["proposed"] += proposed
        totals["accepted"] += accepted
        self._reporter.drafted(span, self.drafter.name, accepted, self._drafting_seconds)

    def release(self, sequence: Sequence) -> None:
        self._rates.pop(sequence, None)
        self.drafter.release(sequence)

    def _choose_lengths(self, spans: list[Span]) -> dict[Sequence, int]:
        rows = _count_rows(spans)
        spare_rows = max(0, self._max_batch_tokens - rows)  # an image may have overrun the budget
        if self._fixed_length is not None:
            return _longest_that_fit(self._estimate(spans), spare_rows)
        if self._costs.is_saturated(rows):
            return {}
        estimates = self._estimate(spans)
        lengths = self._costs.best_lengths(rows, spare_rows, estimates)
        for sequence in estimates.keys() - lengths.keys():
            self._rates[sequence].current.update(_DECAY_WITHOUT_A_DRAFT)
        return lengths

    def _estimate(self, spans: list[Span]) -> dict[Sequence, DraftEstimate]:
        """For each sequence that could have a draft in this step."""
        estimates = {}
        for span in spans:
            sequence = span.sequence
            if not (span.is_decoding and sequence.takes_drafts):
                continue
            # The step gives one token beyond the drafts, and the answer must have room for it too.
            tokens_left = sequence.max_tokens - sequence.generated - 1
            max_length = min(self._fixed_length or _LONGEST_DRAFT, tokens_left)
            if max_length < 1:
                continue
            kind = self.drafter.next_kind(sequence)
            if kind:
                acceptance = self._rates[sequence].select(kind).estimate()
                estimates[sequence] = DraftEstimate(acceptance, max_length)
        return estimates

    def _reserve(self, sequence: Sequence, length: int) -> int:
        """Returns how much of a draft of that length the cache has made room for."""
        while length and not self._cache_manager.reserve(sequence, len(sequence.tokens) + length):
            length -= 1
        return length

    def _propose(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        started = time.perf_counter()
        drafts = self.drafter.propose(lengths, may_stop_early=self._fixed_length is None)
        self._drafting_seconds = time.perf_counter() - started
        rounds = max(map(len, drafts.values()), default=0)
        if rounds:
            self._costs.observe_drafting(len(drafts), rounds, self._drafting_seconds)
        return {sequence: self._before_image(draft) for sequence, draft in drafts.items()}

    def _before_image(self, draft: list[int]) -> list[int]:
        """An image token that is guessed has no image behind it."""
        if self._image_token is not None and self._image_token in draft:
            return draft[: draft.index(self._image_token)]
        return draft


def _count_rows(spans: list[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def _longest_that_fit(
    estimates: dict[Sequence, DraftEstimate],
    spare_rows: int,
) -> dict[Sequence, int]:
    lengths = {}
    for sequence, estimate in estimates.items():
        lengths[sequence] = min(estimate.max_length, spare_rows)
        spare_rows -= lengths[sequence]
    return lengths
