"""Guesses with a smaller model, which has its own KV cache and prefix cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lorakit.base.batch import OwnCache
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.runner import Outcome, Runner
from lorakit.engine.sequence import Sequence, Span
from lorakit.engine.speculation.drafter import DraftKind
from lorakit.lora.memory import Lease
from lorakit.lora.reader import AdapterVersion

_ONLY_KIND = DraftKind(0, prior_acceptance=0.65)
# Once the draft model gives its own run less than this chance, another guess does not pay.
_LEAST_LOGPROB = math.log(0.3)


@dataclass
class _Shadow:
    """The draft model's copy of a request: the same tokens, settings and seed, in other blocks."""

    sequence: Sequence
    # The tokens after `sequence.computed` that have keys and values, but may yet prove wrong.
    unconfirmed: list[int] = field(default_factory=list)


@dataclass
class _Draft:
    """The guesses for one request, while they are being made."""

    request: Sequence
    shadow: _Shadow
    max_length: int
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0

    def extend(self, outcome: Outcome, may_stop_early: bool) -> Span | None:
        """Take in one round. Returns the span that makes the next guess, if there is to be one."""
        span = outcome.span
        self.shadow.unconfirmed += span.token_ids
        if not outcome.choices:
            return None
        for choice in outcome.choices:
            self.tokens.append(choice.token)
            self.logprob += choice.logprob or 0.0
        if may_stop_early and self.logprob < _LEAST_LOGPROB:
            return None
        if len(self.tokens) >= self.max_length or self.tokens[-1] in self.request.end_tokens:
            return None
        return Span(span.sequence, span.stop, span.stop + 1, tuple(self.tokens))


class ModelDrafter:
    def __init__(
        self,
        name: str,
        runner: Runner,
        cache_manager: CacheManager,
        vocabulary_size: int,
        context: int,
        max_batch_tokens: int,
        round_cost: float,
    ) -> None:
        self.name = name
        self.round_cost = round_cost
        self.adapters: dict[str, AdapterVersion] = {}  # by the name of the main model's adapter
        self.cache_manager = cache_manager
        self._runner = runner
        self._vocabulary_size = vocabulary_size
        self._context = context
        self._max_batch_tokens = max_batch_tokens
        self._shadows: dict[Sequence, _Shadow] = {}

    def next_kind(self, sequence: Sequence) -> DraftKind | None:
        return _ONLY_KIND if len(sequence.tokens) < self._context else None

    def propose(
        self,
        lengths: Mapping[Sequence, int],
        may_stop_early: bool,
    ) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, _Draft] = {}  # by the shadow's sequence, which is what spans name
        for request, length in lengths.items():
            # Past its context a draft model may have no position to give, and guesses badly anyway.
            max_length = min(length, self._context - len(request.tokens))
            shadow = self._shadow_of(request)
            self._follow(shadow, request)
            if self._make_ready(shadow.sequence, max_length):
                drafts[shadow.sequence] = _Draft(request, shadow, max_length)

        spans = [Span(sequence, sequence.computed, len(sequence.tokens)) for sequence in drafts]
        while spans:
            outcomes = self._run(spans)
            spans = []
            for outcome in outcomes:
                next_span = drafts[outcome.span.sequence].extend(outcome, may_stop_early)
                if next_span:
                    spans.append(next_span)
        return {draft.request: draft.tokens for draft in drafts.values()}

    def release(self, sequence: Sequence) -> None:
        shadow = self._shadows.pop(sequence, None)
        if shadow:
            self._follow(shadow, sequence)  # so that a chat's next turn finds this answer cached
            self.cache_manager.release(shadow.sequence)

    def clear_cache(self) -> None:
        self.cache_manager.clear()
        if not self.cache_manager.usage().blocks.in_use:
            self._runner.cache.discard()

    def _run(self, spans: list[Span]) -> list[Outcome]:
        return self._runner.run(self.cache_manager.assign_state(spans))

    def _shadow_of(self, request: Sequence) -> _Shadow:
        if request not in self._shadows:
            self._shadows[request] = _Shadow(self._copy(request))
        return self._shadows[request]

    def _follow(self, shadow: _Shadow, request: Sequence) -> None:
        """Take over the request's new tokens, and keep the work on those guessed right."""
        sequence = shadow.sequence
        # A token that only the main model has becomes another, which can spoil only a guess.
        last_token = sequence.vocabulary_size - 1
        new_tokens = request.tokens[len(sequence.tokens) :]
        sequence.tokens += [min(token, last_token) for token in new_tokens]
        if not sequence.blocks:
            return

        confirmed = sequence.computed
        # The newest token is left out: computing it is what gives the next guess. A request that has
        # gained none gets no more guesses, and a recurrent state could not go back by that token.
        stop = -1 if new_tokens else None
        for fed, actual in zip(shadow.unconfirmed, sequence.tokens[confirmed:stop], strict=False):
            if fed != actual:
                break
            confirmed += 1
        self.cache_manager.commit(sequence, confirmed)
        shadow.unconfirmed = []

    def _make_ready(self, sequence: Sequence, draft_length: int) -> bool:
        """Compute a shadow until one step can do the rest. Says whether there is room to draft."""
        cache_manager = self.cache_manager
        length = len(sequence.tokens)
        prefix = None if sequence.blocks else cache_manager.match(sequence)
        with_draft = length + draft_length - 1
        while cache_manager.reserve(sequence, length, prefix):
            prefix = None
            start = sequence.computed
            # There is room for a step's rows at a time, and the guesses count among the last step's.
            farthest = start + self._max_batch_tokens
            stop = cache_manager.reach(sequence, start, length if with_draft <= farthest else min(farthest, length - 1))
            if stop in (start, length):
                return with_draft <= farthest and cache_manager.reserve(sequence, with_draft)
            self._run([Span(sequence, start, stop)])
            cache_manager.commit(sequence, stop)
        return False

    def _copy(self, request: Sequence) -> Sequence:
        adapter = None
        if isinstance(request.adapter, str) and request.lease:
            adapter = self.adapters.get(request.adapter)
        draft_vocabulary_size = adapter.vocabulary_size if adapter else self._vocabulary_size
        vocabulary_size = min(request.vocabulary_size, draft_vocabulary_size)
        biases = request.sampling.logit_bias
        sampling = replace(
            request.sampling,
            logit_bias={token: bias for token, bias in biases.items() if token < vocabulary_size},
            # For stopping early. A sampled guess shares its noise, so its probability says little.
            logprobs=request.sampling.temperature == 0,
            prompt_logprobs=False,
            top_logprobs=0,
        )
        # The grammar is shared. A shadow only asks it, so as to guess nothing that it rules out.
        return replace(
            request,
            is_shadow=True,
            tokens=[],
            sampling=sampling,
            vocabulary_size=vocabulary_size,
            lease=Lease([(adapter.weights, 1.0)], request.id) if adapter else None,
            images=None,  # it guesses from the text alone
            computed=0,
            blocks=[],
            window_blocks=[],
            block_keys=[],
            own_cache=OwnCache(),
        )
