"""Carries out a sampling plan where the logits are, by the rules of `on_host.py`.

The host only queues work until it reads the results, all at once. The noise is torch's, so a seed
gives other draws than on a CPU, but it too depends on nothing but the seed and the position.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lorakit.backends.sampling.plan import (
    LARGEST_SCORE,
    LEAST_TEMPERATURE,
    NO_TOKEN_FITS,
    NOT_FINITE,
    LogitRow,
    RowResult,
    Sampled,
    SamplingPlan,
)
from lorakit.backends.transfer import send
from lorakit.base.errors import GenerationError
from lorakit.base.sampling import Choice

# Sampling takes up to 36 bytes for each logit that it works on, so this keeps it near 300 MB.
_SLICE_LOGITS = 2**23
_LEAST_WEIGHT = torch.finfo(torch.float32).tiny


def sample(logits: torch.Tensor, plan: SamplingPlan) -> list[Sampled]:
    rows = [row for request in plan for row in request.rows()]
    results = iter(sample_rows(logits, rows))
    return [request.collect(list(islice(results, len(request.positions)))) for request in plan]


def sample_rows(logits: torch.Tensor, rows: Sequence[LogitRow]) -> list[RowResult]:
    if not rows:
        return []
    at_once = max(1, _SLICE_LOGITS // logits.shape[1])
    slices = []
    queued = []
    for start in range(0, len(rows), at_once):
        stop = start + at_once
        slices.append(_Slice(rows[start:stop], logits.device, logits.shape[1]))
        queued += slices[-1].queue(logits[start:stop])
    numbers = iter(torch.cat(queued).tolist())  # the step's only wait
    return [result for each in slices for result in each.read(numbers)]


class _Summary(NamedTuple):
    """What comes back for every row."""

    highest_logit: float
    highest_score: float
    token: float
    logprob: float


class _Adjustment(NamedTuple):
    """Distinct tokens, and a value for each."""

    tokens: NDArray[np.int64]
    values: NDArray[Any]


class _Slice:
    """Some rows of a step. It keeps no tensor, so the next slice works in the same memory."""

    def __init__(self, rows: Sequence[LogitRow], device: torch.device, width: int) -> None:
        self._rows = rows
        self._device = device
        self._width = width
        self._choosing = [index for index, row in enumerate(rows) if row.given is None]
        self._grammar_errors: dict[int, GenerationError] = {}
        # The rows that ask for their most likely tokens, by how many.
        self._ranked: dict[int, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            count = min(row.request.settings.top_logprobs, row.request.vocabulary_size)
            if count:
                self._ranked[count].append(index)

    def queue(self, logits: torch.Tensor) -> list[torch.Tensor]:
        """Gives flat float64 tensors, whose numbers `read` takes in the same order."""
        logits = self._own_columns(logits.float())
        scores = self._bar(self._constrain(self._adjust(logits)))
        highest_scores, best = scores.max(1)
        highest_logits = highest_scores if scores is logits else logits.amax(1)
        tokens = self._choose(scores, best)
        own_logprobs = torch.zeros_like(highest_logits)
        rankings = []
        if any(row.needs_logprobs for row in self._rows):
            logprobs = self._reported(logits, scores).log_softmax(1)
            own_logprobs = logprobs.gather(1, tokens[:, None])[:, 0]
            rankings = list(self._rank(logprobs))
        columns = [highest_logits, highest_scores, tokens, own_logprobs]
        summaries = torch.stack([column.double() for column in columns], dim=1)
        return [summaries.flatten(), *rankings]

    def read(self, numbers: Iterator[float]) -> list[RowResult]:
        summaries = [_Summary(*islice(numbers, len(_Summary._fields))) for _ in self._rows]
        rankings = {}
        for count, indices in self._ranked.items():
            for index in indices:
                tokens = [int(token) for token in islice(numbers, count)]
                ranked = zip(tokens, islice(numbers, count), strict=True)
                rankings[index] = {token: logprob for token, logprob in ranked if logprob > -math.inf}
        return [self._result(index, each, rankings.get(index)) for index, each in enumerate(summaries)]

    def _result(self, index: int, summary: _Summary, top: dict[int, float] | None) -> RowResult:
        row = self._rows[index]
        if not math.isfinite(summary.highest_logit):  # a NaN counts as the highest
            return GenerationError(NOT_FINITE)
        if index in self._grammar_errors:
            return self._grammar_errors[index]
        if summary.highest_score == -math.inf:
            return GenerationError(NO_TOKEN_FITS)
        token = int(summary.token) if row.given is None else row.given
        if not row.needs_logprobs:
            return Choice(token)
        has_logit = token < row.request.vocabulary_size
        return Choice(token, summary.logprob if has_logit else None, top)

    def _own_columns(self, logits: torch.Tensor) -> torch.Tensor:
        sizes = [row.request.vocabulary_size for row in self._rows]
        if min(sizes) == self._width:
            return logits
        is_foreign = torch.arange(self._width, device=self._device) >= self._column(sizes, np.int64)
        return logits.masked_fill(is_foreign, -torch.inf)

    def _adjust(self, logits: torch.Tensor) -> torch.Tensor:
        """Biases, then the repetition penalty, then the penalties that count the answer."""
        biases = self._gather(_biases)
        repetitions = self._gather(_repetition_penalties)
        answer_penalties = self._gather(_answer_penalties)
        if not (biases or repetitions or answer_penalties):
            return logits
        scores = logits.clone(memory_format=torch.contiguous_format)
        flat = scores.view(-1)
        if biases:
            places, values = biases
            flat[places] += values
        if repetitions:
            places, values = repetitions
            before = flat[places]
            after = torch.where(before > 0, before / values, before * values)
            flat[places] = after.clamp(-LARGEST_SCORE, LARGEST_SCORE)
        if answer_penalties:
            places, values = answer_penalties
            flat[places] -= values
        return scores

    def _gather(
        self,
        adjustment_of: Callable[[LogitRow], _Adjustment | None],
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Places in the flattened scores, and a value for each."""
        places = []
        values = []
        for index in self._choosing:
            adjustment = adjustment_of(self._rows[index])
            if adjustment:
                places.append(index * self._width + adjustment.tokens)
                values.append(adjustment.values)
        if not places:
            return None
        sent_places = send(np.concatenate(places), self._device, np.int64)
        return sent_places, send(np.concatenate(values), self._device, np.float32)

    def _constrain(self, scores: torch.Tensor) -> torch.Tensor:
        """The grammars work on the host while the forward pass still runs."""
        constrained = [index for index in self._choosing if self._rows[index].request.allowed_tokens]
        if not constrained:
            return scores
        allowed = np.zeros((len(constrained), self._width), np.bool_)
        for mask, index in zip(allowed, constrained, strict=True):
            row = self._rows[index]
            size = row.request.vocabulary_size
            assert row.request.allowed_tokens
            try:
                mask[:size] = row.request.allowed_tokens(row.drafts, size)
            except GenerationError as error:  # it counts only if the drafts before the row are kept
                self._grammar_errors[index] = error.with_traceback(None)
        indices = self._indices(constrained)
        masked = scores[indices].masked_fill(~send(allowed, self._device), -torch.inf)
        return scores.index_copy(0, indices, masked)

    def _bar(self, scores: torch.Tensor) -> torch.Tensor:
        bars = self._gather(_bars)
        if not bars:
            return scores
        places, values = bars
        barred = scores.clone(memory_format=torch.contiguous_format)
        barred.view(-1)[places] = values
        has_token_left = barred.amax(1, keepdim=True) > -torch.inf
        return torch.where(has_token_left, barred, scores)

    def _choose(self, scores: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
        tokens = best
        drawn = [index for index in self._choosing if self._rows[index].request.settings.temperature > 0]
        if drawn:
            indices = self._indices(drawn)
            tokens[indices] = self._draw(scores[indices], [self._rows[index] for index in drawn])
        if len(self._choosing) < len(self._rows):
            given = self._indices([-1 if row.given is None else row.given for row in self._rows])
            tokens = torch.where(given < 0, tokens, given.clamp(max=self._width - 1))
        return tokens

    def _draw(self, scores: torch.Tensor, rows: list[LogitRow]) -> torch.Tensor:
        """The least exponential noise over weight is a fair draw."""
        weights = self._tempered(scores, rows).exp_()
        is_kept = weights >= self._least_weights(weights, rows, _LEAST_WEIGHT)
        noise = torch.ones_like(weights)
        generator = torch.Generator(self._device)
        for own_noise, row in zip(noise, rows, strict=True):
            entropy = np.random.SeedSequence([row.position, row.request.seed])
            generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
            own_noise[: row.request.vocabulary_size].exponential_(generator=generator)
        return torch.where(is_kept, noise.div_(weights), torch.inf).argmin(1)

    def _tempered(self, scores: torch.Tensor, rows: list[LogitRow]) -> torch.Tensor:
        temperatures = [max(row.request.settings.temperature, LEAST_TEMPERATURE) for row in rows]
        tempered = scores - scores.amax(1, keepdim=True)
        return tempered.div_(self._column(temperatures))

    def _reported(self, logits: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The logits, but for rows that ask for the distribution that their token was drawn from."""
        processed = [index for index in self._choosing if self._rows[index].request.settings.processes_logprobs]
        if not processed:
            return logits
        indices = self._indices(processed)
        reported = logits.index_copy(0, indices, scores[indices])
        drawn = [index for index in processed if self._rows[index].request.settings.temperature > 0]
        if drawn:
            indices = self._indices(drawn)
            rows = [self._rows[index] for index in drawn]
            tempered = self._tempered(scores[indices], rows)
            weights = tempered.exp()
            is_dropped = weights < self._least_weights(weights, rows, floor=0.0)
            reported[indices] = tempered.masked_fill_(is_dropped, -torch.inf)
        return reported

    def _least_weights(self, weights: torch.Tensor, rows: list[LogitRow], floor: float) -> torch.Tensor:
        """The lowest weight that top_k, top_p and min_p keep of each row, whose highest is 1."""
        settings = [row.request.settings for row in rows]
        least = self._column([max(each.min_p, floor) for each in settings])
        if not any(each.top_k > 0 or each.top_p < 1 for each in settings):
            return least
        ordered = weights.sort(dim=1, descending=True).values
        counts = [min(each.top_k or self._width, self._width) for each in settings]
        last_by_k = self._column(counts, np.int64) - 1
        top_p = self._column([each.top_p for each in settings], np.float64)
        mass = ordered.cumsum(1, dtype=torch.float64)
        is_short = mass < top_p * mass.gather(1, last_by_k)
        last_by_p = is_short.sum(1, keepdim=True).minimum(last_by_k)
        last = torch.where(top_p < 1, last_by_p, last_by_k)
        return least.maximum(ordered.gather(1, last))

    def _rank(self, logprobs: torch.Tensor) -> Iterator[torch.Tensor]:
        """For each row that asks, its most likely tokens and then their log-probabilities."""
        for count, indices in self._ranked.items():
            # Not topk, whose order among ties is arbitrary.
            values, tokens = logprobs[self._indices(indices)].sort(dim=1, descending=True, stable=True)
            yield torch.cat([tokens[:, :count].double(), values[:, :count].double()], dim=1).flatten()

    def _indices(self, values: list[int]) -> torch.Tensor:
        return send(values, self._device, np.int64)

    def _column(self, values: Sequence[float], dtype: type = np.float32) -> torch.Tensor:
        return send(values, self._device, dtype)[:, None]


def _biases(row: LogitRow) -> _Adjustment | None:
    biases = row.request.settings.logit_bias
    if not biases:
        return None
    return _Adjustment(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32))


def _bars(row: LogitRow) -> _Adjustment | None:
    tokens = row.barred_tokens()
    if not tokens:
        return None
    return _Adjustment(np.array(tokens, np.int64), np.full(len(tokens), -np.inf))


def _repetition_penalties(row: LogitRow) -> _Adjustment | None:
    penalty = row.request.settings.repetition_penalty
    if penalty == 1:
        return None
    tokens = np.unique(row.earlier_tokens())
    return _Adjustment(tokens, np.full(len(tokens), penalty))


def _answer_penalties(row: LogitRow) -> _Adjustment | None:
    settings = row.request.settings
    if not (settings.presence_penalty or settings.frequency_penalty):
        return None
    return _Adjustment(*row.answer_penalties())
