"""Computes the spans of one step, and changes no sequence while it does."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lorakit.backends.protocol import Cache, Floats
from lorakit.base.batch import Batch, BatchSpan
from lorakit.base.errors import GenerationError
from lorakit.engine import sampler
from lorakit.engine.sequence import Choice, Span
from lorakit.models.loading import AnyDecoder


@dataclass(frozen=True, slots=True)
class Outcome:
    span: Span
    prompt_scores: list[Choice]
    # From the end of its sequence on: one for each draft that matched, and then one more.
    choices: list[Choice]
    error: str | None = None


class Runner:
    def __init__(self, decoder: AnyDecoder, cache: Cache) -> None:
        self._decoder = decoder
        self.cache = cache

    def run(self, spans: list[Span]) -> list[Outcome]:
        spans = sorted(spans, key=adapter_of)
        logits = self._decoder.forward(build_batch(spans), self.cache)
        outcomes, stop = [], 0
        for span in spans:
            start, stop = stop, stop + len(span.logit_positions)
            # Columns beyond its own vocabulary are tokens that a neighbour's adapter added.
            outcomes.append(_read_logits(span, logits[start:stop, : span.sequence.vocabulary_size]))
        return outcomes


def adapter_of(span: Span) -> bytes:
    return span.sequence.lease.digest if span.sequence.lease else b""


def ends_verification(span: Span, depth: int, choice: Choice) -> bool:
    return span.drafts[depth : depth + 1] != (choice.token,) or choice.token in span.sequence.end_tokens


def build_batch(spans: list[Span]) -> Batch:
    token_ids: list[int] = []
    logit_rows: list[int] = []
    batch_spans: list[BatchSpan] = []
    image_rows = []
    for span in spans:
        offset, images = len(token_ids) - span.start, span.sequence.images
        logit_rows += (offset + position for position in span.logit_positions)
        if images:
            image_rows += [(offset + position, rows) for position, rows in images.rows_in(span.start, span.stop)]
        token_ids += span.token_ids
        batch_spans += _batch_spans(span)
    return Batch(tuple(token_ids), tuple(batch_spans), tuple(logit_rows), tuple(image_rows))


def _batch_spans(span: Span) -> Iterator[BatchSpan]:
    """One, and another from each place where an activated LoRA begins, or cross-attention turns to an image."""
    sequence, blocks, images = span.sequence, tuple(span.sequence.blocks), span.sequence.images
    changes = {sequence.adapter_start, *images.span_breaks} if images else {sequence.adapter_start}
    inside = sorted(position for position in changes if span.start < position < span.stop)
    for start, stop in pairwise([span.start, *inside, span.stop]):
        terms = sequence.lease.packed if sequence.lease and start >= sequence.adapter_start else ()
        rotary, view = (images.rotary_in(start, stop), images.view_at(start)) if images else ((), None)
        yield BatchSpan(stop - start, start, blocks, terms, sequence.long_rope, rotary, view)


def _read_logits(span: Span, logits: Floats) -> Outcome:
    sequence = span.sequence
    scores, choices = [], []
    for position, row in zip(span.logit_positions, logits, strict=True):
        top = int(row.argmax())  # a NaN counts as the highest, so this also shows whether the row is sound
        if not np.isfinite(row[top]):
            return Outcome(span, [], [], error=sampler.NOT_FINITE)
        if (depth := position + 1 - len(sequence.tokens)) < 0:
            scores.append(sampler.score(row, sequence.tokens[position + 1], sequence.sampling))
            continue
        try:
            choices.append(choice := sampler.choose(row, top, sequence, span.drafts[:depth]))
        except GenerationError as error:  # its grammar has no way on
            return Outcome(span, [], [], error=str(error))
        if ends_verification(span, depth, choice):
            break
    return Outcome(span, scores, choices)
