"""Lengthens a step's decoding spans with drafts, and learns from what became of them."""

import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile

from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.sequence import Sequence, Span
from lorakit.engine.speculation.costs import StepCosts
from lorakit.engine.speculation.drafter import Drafter, Prospect

_LONGEST_DRAFT = 15
_PRIOR_WEIGHT = 2.0
_KEPT_AFTER_A_DRAFT = 0.9
# Evidence fades while unused too, so a request whose guesses failed is tried again now and then.
_KEPT_AFTER_A_PASS = 0.98


@dataclass
class _Record:
    right: float = 0.0
    tried: float = 0.0

    def chance(self, prospect: Prospect) -> float:
        return (self.right + _PRIOR_WEIGHT * prospect.chance) / (self.tried + _PRIOR_WEIGHT)

    def update(self, kept: float, right: int = 0, tried: int = 0) -> None:
        self.right, self.tried = kept * self.right + right, kept * self.tried + tried


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        paging: CacheManager,
        reporter: Reporter,
        max_batch_tokens: int,
        fixed_length: int | None,
        image_token: int | None,
    ) -> None:
        self.drafter = drafter
        self.totals: dict[str | None, dict[str, int]] = {}  # by adapter
        self._paging = paging
        self._reporter = reporter
        self._max_batch_tokens = max_batch_tokens
        self._fixed_length = fixed_length
        self._image_token = image_token
        self._costs = StepCosts(drafter.round_cost)
        self._records: dict[Sequence, dict[int, _Record]] = defaultdict(lambda: defaultdict(_Record))
        self._prospects: dict[Sequence, Prospect] = {}
        self._drafting_seconds = 0.0

    def extend(self, spans: list[Span]) -> list[Span]:
        """Drafts get only the rows and the blocks that the scheduler has left over."""
        lengths = self._choose_lengths(spans)
        lengths = {
            sequence: fitting for sequence in lengths if (fitting := self._find_blocks(sequence, lengths[sequence]))
        }
        if not lengths:
            return spans
        started = time.perf_counter()
        drafts = self.drafter.propose(lengths, may_stop_early=self._fixed_length is None)
        self._drafting_seconds = time.perf_counter() - started
        if rounds := max(map(len, drafts.values()), default=0):
            self._costs.observe_drafting(len(drafts), rounds, self._drafting_seconds)
        words = {each: list(takewhile(lambda token: token != self._image_token, drafts[each])) for each in drafts}
        return [span.with_drafts(words.get(span.sequence, [])) for span in spans]

    def observe_step(self, spans: list[Span], seconds: float) -> None:
        # A prompt's rows skip the head and read more of the cache, so they follow another curve.
        if all(span.is_decoding for span in spans):
            self._costs.observe_step(sum(span.stop - span.start for span in spans), seconds)

    def observe_verdict(self, span: Span, accepted: int) -> None:
        sequence, proposed = span.sequence, len(span.drafts)
        record = self._records[sequence][self._prospects[sequence].kind]
        record.update(_KEPT_AFTER_A_DRAFT, accepted, min(accepted + 1, proposed))  # the rest were never tried
        # Blends share an entry, since their weights are endless.
        name = "blends" if isinstance(sequence.adapter, dict) else sequence.adapter
        totals = self.totals.setdefault(name, {"proposed": 0, "accepted": 0})
        totals["proposed"] += proposed
        totals["accepted"] += accepted
        self._reporter.drafted(span, self.drafter.name, accepted, self._drafting_seconds)

    def release(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._prospects.pop(sequence, None)
        self.drafter.release(sequence)

    def _choose_lengths(self, spans: list[Span]) -> dict[Sequence, int]:
        rows = sum(span.stop - span.start for span in spans)
        room = self._max_batch_tokens - rows
        if self._fixed_length is None and self._costs.is_saturated(rows):
            return {}
        offers = {span.sequence: offer for span in spans if span.is_decoding and (offer := self._offer(span.sequence))}
        if self._fixed_length is None:
            lengths = self._costs.best_lengths(rows, room, offers)
            for sequence in offers.keys() - lengths.keys():
                self._records[sequence][self._prospects[sequence].kind].update(_KEPT_AFTER_A_PASS)
            return lengths
        lengths = {}
        for sequence, (_, limit) in offers.items():
            lengths[sequence] = min(limit, room)
            room -= lengths[sequence]
        return lengths

    def _offer(self, sequence: Sequence) -> tuple[float, int] | None:
        # The step gives one token beyond the drafts, and the answer must have room for that too.
        limit = min(self._fixed_length or _LONGEST_DRAFT, sequence.max_tokens - sequence.generated - 1)
        if limit < 1 or not sequence.takes_drafts or not (prospect := self.drafter.prospect(sequence)):
            return None
        self._prospects[sequence] = prospect
        return self._records[sequence][prospect.kind].chance(prospect), limit

    def _find_blocks(self, sequence: Sequence, length: int) -> int:
        while length and not self._paging.grow(sequence, len(sequence.tokens) + length):
            length -= 1
        return length
