"""Computes the spans of one step on a backend, and adds no token to any sequence."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lorakit.backends.protocol import Backend, CacheSizes, Executor, Floats
from lorakit.backends.sampling.plan import NOT_FINITE, RequestPlan, Sampled
from lorakit.base.batch import Batch, BatchSpan
from lorakit.base.errors import GenerationError, LorakitError
from lorakit.base.sampling import Choice
from lorakit.engine.cache.records import CachePlan
from lorakit.engine.sequence import Sequence, Span
from lorakit.models.loading import Model
from lorakit.models.towers import stand_in_tokens


@dataclass(slots=True)
class Outcome:
    span: Span
    prompt_scores: list[Choice]
    # From the end of its sequence on: one for each draft that matched, and then one more.
    choices: list[Choice]
    error: LorakitError | None = None
    hidden: Floats | None = None  # for a task: the states at the span's `hidden_positions`


class Runner:
    def __init__(self, backend: Backend, executor: Executor, stand_ins: Mapping[int, int]) -> None:
        """`stand_ins` gives the tokens that the model embeds in the place of some others."""
        self.cache = executor.cache
        self.executor = executor
        self._backend = backend
        self._stand_ins = stand_ins

    def run(self, spans: list[Span]) -> list[Outcome]:
        if self.executor.wants_prefixes_together:
            spans = sorted(spans, key=lambda span: span.sequence.blocks)
        spans = sorted(spans, key=_adapter_digest)  # stable, so that order holds within an adapter
        batch = _build_batch(spans)
        if self._stand_ins:
            batch = replace(batch, token_ids=tuple(self._stand_ins.get(token, token) for token in batch.token_ids))
        plan = [_plan_sampling(span) for span in spans]
        if not batch.hidden_rows:
            return self._sample(spans, self.executor.forward(batch), plan)
        logits, hidden = self.executor.forward_with_hidden(batch)
        outcomes = self._sample(spans, logits, plan)
        _share_out(hidden, outcomes)
        return outcomes

    def _sample(self, spans: list[Span], logits: Any, plan: list[RequestPlan]) -> list[Outcome]:
        if any(span.sequence.watch_logits for span in spans):
            _show_logits(spans, logits, plan)
        results = self._backend.sample(logits, plan)
        if any(span.sequence.grammar for span in spans):
            self._hold_to_grammars(spans, logits, results)
        return [
            Outcome(span, result.prompt_scores, result.choices, result.error)
            for span, result in zip(spans, results, strict=True)
        ]

    def _hold_to_grammars(self, spans: list[Span], logits: Any, results: list[Sampled]) -> None:
        """Check the choices that were not steered. An answer's first refused one is made again, with a mask."""
        refused = []
        for index, (span, result) in enumerate(zip(spans, results, strict=True)):
            grammar = span.sequence.grammar
            if grammar is None or grammar.is_steering or span.sequence.is_shadow or not result.choices:
                continue
            if allowed := grammar.count_allowed([choice.token for choice in result.choices]):
                del result.choices[allowed:]  # a refused one comes up again, first in the next step
            else:
                grammar.start_steering()
                refused.append(index)
        if not refused:
            return
        starts = list(accumulate((len(span.logit_positions) for span in spans), initial=0))
        rows = [row for index in refused for row in range(starts[index], starts[index + 1])]
        plan = [_plan_sampling(spans[index]) for index in refused]
        for index, result in zip(refused, self._backend.sample(logits[rows], plan), strict=True):
            results[index] = result


def make_runner(model: Model, plan: CachePlan) -> Runner:
    decoder = model.decoder
    sizes = CacheSizes(plan.blocks, plan.window_blocks, plan.state_slots)
    executor = decoder.backend.start(decoder, sizes, max_rows=plan.span_tokens)
    return Runner(decoder.backend, executor, stand_in_tokens(model.config))


def _show_logits(spans: list[Span], logits: Any, plan: list[RequestPlan]) -> None:
    start = 0
    for span, request in zip(spans, plan, strict=True):
        stop = start + len(request.positions)
        if span.sequence.watch_logits and stop > start:
            span.sequence.watch_logits(request.positions, logits[start:stop, : request.vocabulary_size])
        start = stop


def _share_out(hidden: Floats, outcomes: list[Outcome]) -> None:
    """Give each task its rows of the step's hidden states."""
    first = 0
    for outcome in outcomes:
        count = len(outcome.span.hidden_positions)
        if count == 0:
            continue
        outcome.hidden = hidden[first : first + count]
        first += count
        if not np.isfinite(outcome.hidden).all():
            outcome.error = GenerationError(NOT_FINITE)


def _adapter_digest(span: Span) -> bytes:
    lease = span.sequence.lease
    return lease.digest if lease else b""


def _build_batch(spans: list[Span]) -> Batch:
    token_ids: list[int] = []
    batch_spans: list[BatchSpan] = []
    logit_rows: list[int] = []
    hidden_rows: list[int] = []
    image_rows: list[tuple[int, Any]] = []
    for span in spans:
        offset = len(token_ids) - span.start  # from a position in the sequence to a row
        token_ids += span.token_ids
        for start, stop in pairwise(_boundaries(span)):
            batch_spans.append(_batch_span(span, start, stop))
        positions = span.logit_positions
        logit_rows += range(offset + positions.start, offset + positions.stop)
        if span.sequence.task:
            hidden_rows += (offset + position for position in span.hidden_positions)
        if span.sequence.images:
            for position, rows in span.sequence.images.rows_in(span.start, span.stop):
                image_rows.append((offset + position, rows))
    return Batch(
        token_ids=tuple(token_ids),
        spans=tuple(batch_spans),
        logit_rows=tuple(logit_rows),
        image_rows=tuple(image_rows),
        hidden_rows=tuple(hidden_rows),
    )


def _boundaries(span: Span) -> list[int]:
    """Where a span is cut into BatchSpans, with its own start and stop.

    All rows of a BatchSpan must have the same adapter and see the same images.
    """
    if span.stop - span.start == 1:
        return [span.start, span.stop]
    breaks = {span.sequence.adapter_start}
    if span.sequence.images:
        breaks.update(span.sequence.images.span_breaks)
    inside = sorted(position for position in breaks if span.start < position < span.stop)
    return [span.start, *inside, span.stop]


def _batch_span(span: Span, start: int, stop: int) -> BatchSpan:
    """A part of the span, or all of one that has a state."""
    sequence = span.sequence
    images = sequence.images
    lease = sequence.lease if start >= sequence.adapter_start else None
    terms = lease.packed if lease else ()
    rotary = images.rotary_in(start, stop) if images else ()
    view = images.view_at(start) if images else None
    return BatchSpan(
        rows=stop - start,
        first_position=start,
        blocks=tuple(sequence.blocks),
        terms=terms,
        long_rope=sequence.long_rope,
        rotary=rotary,
        image=view,
        bidirectional=images is not None and images.looks_ahead_at(start),
        window_blocks=tuple(sequence.window_blocks),
        state=span.state,
        own_cache=sequence.own_cache,
    )


def _is_masked(sequence: Sequence) -> bool:
    if sequence.grammar is None:
        return False
    # A processed log-probability is a share of what the grammar allows, which only a mask tells.
    return sequence.grammar.is_steering or sequence.is_shadow or sequence.sampling.processes_logprobs


def _plan_sampling(span: Span) -> RequestPlan:
    sequence = span.sequence
    logit_positions = span.logit_positions
    return RequestPlan(
        settings=sequence.sampling,
        seed=sequence.seed,
        tokens=sequence.tokens,
        prompt_length=sequence.prompt_length,
        end_tokens=sequence.end_tokens,
        vocabulary_size=sequence.vocabulary_size,
        # The logits at a position predict the token at the next.
        positions=range(logit_positions.start + 1, logit_positions.stop + 1),
        drafts=span.drafts,
        allowed_tokens=sequence.grammar.allowed if sequence.grammar and _is_masked(sequence) else None,
    )
