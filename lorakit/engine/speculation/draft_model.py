"""Guesses with a smaller model, which has its own paged K/V and prefix cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.runner import Runner
from lorakit.engine.sequence import Sequence, Span
from lorakit.engine.speculation.drafter import Prospect
from lorakit.lora.memory import Lease
from lorakit.lora.reader import AdapterVersion

_PROSPECT = Prospect(0, 0.65)
# Once the draft model itself gives its run less than this chance, a further guess costs more than it brings.
_LEAST_LOGPROB = math.log(0.3)


@dataclass
class _Shadow:
    """A request as the draft model sees it: the same tokens, settings and seed, with blocks of its own."""

    sequence: Sequence
    fed: list[int] = field(default_factory=list)  # past `computed`: they have K/V, but may prove wrong


class ModelDrafter:
    def __init__(
        self,
        name: str,
        runner: Runner,
        paging: CacheManager,
        vocabulary_size: int,
        context: int,
        chunk: int,
        round_cost: float,
    ) -> None:
        self.name = name
        self.round_cost = round_cost
        self.partners: dict[str, AdapterVersion] = {}  # by the name of the main model's adapter
        self.paging = paging
        self._runner = runner
        self._vocabulary_size = vocabulary_size
        self._context = context
        self._chunk = chunk
        self._shadows: dict[Sequence, _Shadow] = {}

    def prospect(self, sequence: Sequence) -> Prospect | None:
        return _PROSPECT if len(sequence.tokens) < self._context else None

    def propose(self, lengths: Mapping[Sequence, int], may_stop_early: bool) -> dict[Sequence, list[int]]:
        # Past its context a draft model may have no position to give, and guesses badly anyway.
        lengths = {each: min(length, self._context - len(each.tokens)) for each, length in lengths.items()}
        ready = {self._shadows[each].sequence: each for each in lengths if self._catch_up(each, lengths[each])}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in ready.values()}
        logprobs = dict.fromkeys(drafts, 0.0)
        spans = [Span(shadow, shadow.computed, len(shadow.tokens)) for shadow in ready]
        while spans:
            outcomes, spans = self._runner.run(spans), []
            for outcome in outcomes:
                span, sequence = outcome.span, ready[outcome.span.sequence]
                self._shadows[sequence].fed += span.token_ids
                drafts[sequence] += [choice.token for choice in outcome.choices]
                logprobs[sequence] += sum(choice.logprob or 0.0 for choice in outcome.choices)
                if may_stop_early and logprobs[sequence] < _LEAST_LOGPROB:
                    continue
                guesses = drafts[sequence]
                if outcome.choices and len(guesses) < lengths[sequence] and guesses[-1] not in sequence.end_tokens:
                    spans.append(Span(span.sequence, span.stop, span.stop + 1, tuple(guesses)))
        return drafts

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._follow(shadow, sequence)  # so that the next turn of a chat finds this answer cached
            self.paging.release(shadow.sequence)

    def clear_cache(self) -> None:
        self.paging.pool.forget()
        if not self.paging.pool.in_use:
            self._runner.cache.discard()

    def _catch_up(self, sequence: Sequence, length: int) -> bool:
        """Compute all but the last chunk of what the request has gained. Says whether there is room to draft."""
        shadow = self._shadows.get(sequence) or self._shadows.setdefault(sequence, _Shadow(self._copy(sequence)))
        own, paging = shadow.sequence, self.paging
        self._follow(shadow, sequence)
        has_blocks = own.blocks or paging.start(own, paging.pool.find(paging.reusable_keys(own)))
        while has_blocks and len(own.tokens) - own.computed > self._chunk and paging.grow(own, len(own.tokens)):
            self._runner.run([Span(own, own.computed, own.computed + self._chunk)])
            paging.commit(own, own.computed + self._chunk)
        return bool(has_blocks) and paging.grow(own, len(own.tokens) + length - 1)

    def _follow(self, shadow: _Shadow, sequence: Sequence) -> None:
        own = shadow.sequence
        # A token that only the main model has becomes another. That can spoil a guess, and nothing else.
        own.tokens += [min(token, own.vocabulary_size - 1) for token in sequence.tokens[len(own.tokens) :]]
        stop = own.computed
        while stop - own.computed < len(shadow.fed) and stop < len(own.tokens) - 1:
            if shadow.fed[stop - own.computed] != own.tokens[stop]:
                break
            stop += 1
        self.paging.commit(own, stop)
        shadow.fed = []

    def _copy(self, sequence: Sequence) -> Sequence:
        partner = self.partners.get(sequence.adapter) if isinstance(sequence.adapter, str) and sequence.lease else None
        size = min(sequence.vocabulary_size, partner.vocabulary_size if partner else self._vocabulary_size)
        biases = {token: bias for token, bias in sequence.sampling.logit_bias.items() if token < size}
        # Only a greedy guess is as likely to be right as it is probable: a sampled one shares its noise.
        scored = sequence.sampling.temperature == 0
        sampling = replace(sequence.sampling, logit_bias=biases, logprobs=scored, prompt_logprobs=False, top_logprobs=0)
        # The grammar is shared. A shadow only asks it, and so guesses nothing that it would rule out.
        return replace(
            sequence,
            tokens=[],
            sampling=sampling,
            vocabulary_size=size,
            lease=Lease([(partner.weights, 1.0)], sequence.id) if partner else None,
            images=None,  # it guesses from the text alone
            computed=0,
            blocks=[],
            block_keys=[],
        )
