"""Computes the spans of one step, and changes no sequence while it does."""

from dataclasses import dataclass

import numpy as np

from lorakit.batch import Batch, BatchSpan
from lorakit.engine import sampler
from lorakit.engine.sequence import Choice, Span
from lorakit.kernels.backend import Cache, Floats
from lorakit.models.decoder import Decoder

_NOT_FINITE = (
    "The model's scores became NaN or infinite. Check the adapter's weights and lora_alpha, or try dtype='float32'."
)


@dataclass(frozen=True, slots=True)
class Outcome:
    span: Span
    prompt_logprobs: list[float]
    choice: Choice | None = None  # only where the span reaches the end of its sequence
    error: str | None = None


class Runner:
    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self._decoder = decoder
        self.cache = cache

    def run(self, spans: list[Span]) -> list[Outcome]:
        spans = sorted(spans, key=lambda span: span.sequence.adapter.digest if span.sequence.adapter else b"")
        logits = self._decoder.forward(_build_batch(spans), self.cache)
        # A NaN counts as the highest value, so the best logit also shows whether a row is sound.
        best = [int(row.argmax()) for row in logits]
        outcomes, stop = [], 0
        for span in spans:
            start, stop = stop, stop + len(span.logit_positions)
            outcomes.append(_read_logits(span, logits[start:stop], best[start:stop]))
        return outcomes


def _build_batch(spans: list[Span]) -> Batch:
    token_ids: list[int] = []
    logit_rows: list[int] = []
    batch_spans = []
    for span in spans:
        sequence = span.sequence
        logit_rows += (len(token_ids) + position - span.start for position in span.logit_positions)
        token_ids += sequence.tokens[span.start : span.stop]
        adapter = sequence.adapter.packed if sequence.adapter else None
        batch_spans.append(BatchSpan(span.stop - span.start, span.start, tuple(sequence.blocks), adapter))
    return Batch(tuple(token_ids), tuple(batch_spans), tuple(logit_rows))


def _read_logits(span: Span, logits: Floats, best: list[int]) -> Outcome:
    sequence = span.sequence
    scores, choice = [], None
    for position, row, top in zip(span.logit_positions, logits, best, strict=True):
        if not np.isfinite(row[top]):
            return Outcome(span, [], error=_NOT_FINITE)
        if position + 1 < len(sequence.tokens):
            scores.append(float(sampler.log_softmax(row)[sequence.tokens[position + 1]]))
        else:
            choice = sampler.choose(row, top, sequence)
    return Outcome(span, scores, choice)
