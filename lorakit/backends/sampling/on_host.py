"""Carries out a sampling plan in numpy, row by row.

A choice depends on its row, the tokens before it and the seed, and on nothing else: not on
neighbours in the batch, and not on how often the position has been computed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lorakit.backends.protocol import Floats
from lorakit.backends.sampling.plan import (
    LARGEST_SCORE,
    LEAST_TEMPERATURE,
    NO_TOKEN_FITS,
    NOT_FINITE,
    LogitRow,
    RequestPlan,
    RowResult,
    Sampled,
    SamplingPlan,
)
from lorakit.base.errors import GenerationError
from lorakit.base.sampling import Choice
from lorakit.base.settings import Sampling

_LEAST_NOISE = 1e-300
_RUN_TOKENS = 256


# Extreme settings are meant to overflow and underflow, whatever the caller has told numpy.
@np.errstate(over="ignore", under="ignore")
def sample(logits: Floats, plan: SamplingPlan) -> list[Sampled]:
    results = []
    start = 0
    for request in plan:
        stop = start + len(request.positions)
        results.append(sample_request(request, logits[start:stop, : request.vocabulary_size]))
        start = stop
    return results


def sample_request(request: RequestPlan, logits: Floats) -> Sampled:
    return request.collect(map(sample_row, request.rows(), logits))


def sample_row(row: LogitRow, logits: Floats) -> RowResult:
    settings = row.request.settings
    best = int(logits.argmax())
    if not math.isfinite(logits.item(best)):  # a NaN counts as the highest
        return GenerationError(NOT_FINITE)
    if row.given is not None:
        return _with_logprobs(row.given, logits, settings)
    try:
        scores = _bar(row, _constrain(row, _adjust(row, logits)))
    except GenerationError as error:
        return error.with_traceback(None)  # which would keep the step's logits alive
    if settings.temperature > 0:
        token = _draw(scores, settings, row.request.seed, row.position)
    elif scores is logits:
        token = best
    else:
        token = int(scores.argmax())
    if settings.processes_logprobs:
        return _with_logprobs(token, _processed(scores, settings), settings)
    return _with_logprobs(token, logits, settings) if settings.logprobs else Choice(token)


def _adjust(row: LogitRow, logits: Floats) -> Floats:
    """Biases, then penalties.

    The repetition penalty counts the prompt too, and the others do not.
    """
    settings = row.request.settings
    penalty = settings.repetition_penalty
    counts_answer = settings.presence_penalty or settings.frequency_penalty
    if not (settings.logit_bias or penalty != 1 or counts_answer):
        return logits
    scores = logits.copy()
    if settings.logit_bias:
        scores[list(settings.logit_bias)] += list(settings.logit_bias.values())
    if penalty != 1:
        seen = row.earlier_tokens()
        before = scores[seen]
        after = np.where(before > 0, before / penalty, before * penalty)
        scores[seen] = after.clip(-LARGEST_SCORE, LARGEST_SCORE)
    if counts_answer:
        tokens, penalties = row.answer_penalties()
        scores[tokens] -= penalties
    return scores


def _constrain(row: LogitRow, scores: Floats) -> Floats:
    if row.request.allowed_tokens is None:
        return scores
    allowed = row.request.allowed_tokens(row.drafts, len(scores))
    scores = np.where(allowed, scores, np.float32(-np.inf))
    if scores.max() == -np.inf:
        raise GenerationError(NO_TOKEN_FITS)
    return scores


def _bar(row: LogitRow, scores: Floats) -> Floats:
    tokens = row.barred_tokens()
    if not tokens:
        return scores
    barred = scores.copy()
    barred[tokens] = -np.inf
    return scores if barred.max() == -np.inf else barred


def _draw(scores: Floats, settings: Sampling, seed: int, position: int) -> int:
    """Draws a run of neighbouring tokens, then one of them.

    Noise for every token would cost far more.
    """
    weights = _tempered(scores, settings)
    np.exp(weights, out=weights)
    least = _least_weight(weights, settings)
    if least:
        weights *= weights >= least
    runs = np.add.reduceat(weights, np.arange(0, len(weights), _RUN_TOKENS))
    # The runs' noise comes last, so that a draft model with another vocabulary size gets the same.
    noise = np.random.default_rng([position, seed]).standard_exponential(_RUN_TOKENS + len(runs))
    first = _RUN_TOKENS * _exponential_race(runs, noise[_RUN_TOKENS:])
    return first + _exponential_race(weights[first : first + _RUN_TOKENS], noise)


def _tempered(scores: Floats, settings: Sampling) -> Floats:
    tempered: Floats = scores - scores.max()
    tempered /= max(settings.temperature, LEAST_TEMPERATURE)
    return tempered


def _processed(scores: Floats, settings: Sampling) -> Floats:
    """Logits of the distribution that `_draw` draws from. A greedy choice has no temperature and no filter."""
    if settings.temperature == 0:
        return scores
    tempered = _tempered(scores, settings)
    weights = np.exp(tempered)
    tempered[weights < _least_weight(weights, settings)] = -np.inf
    return tempered


def _exponential_race(weights: Floats, noise: NDArray[np.float64]) -> int:
    """The highest weight over noise is a fair draw, which a small change of weights seldom alters."""
    return int(np.argmax(weights / np.maximum(noise[: len(weights)], _LEAST_NOISE)))


def _least_weight(weights: Floats, settings: Sampling) -> float:
    """The lowest weight that top_k, top_p and min_p keep, applied in transformers' order.

    The highest weight is 1, and tokens of equal weight are kept or dropped together.
    """
    least = settings.min_p
    candidates = weights
    if 0 < settings.top_k < len(weights):
        candidates = np.partition(weights, -settings.top_k)[-settings.top_k :]
        least = max(least, float(candidates[0]))
    if settings.top_p < 1:
        total = candidates.sum(dtype=np.float64)
        # All the lighter ones together weigh less than what top_p drops, so they need no sorting.
        negligible = float((1 - settings.top_p) * total / len(candidates))
        ordered = np.sort(candidates[candidates >= negligible])[::-1]
        mass = np.cumsum(ordered, dtype=np.float64)
        last = np.searchsorted(mass[:-1], settings.top_p * total)
        least = max(least, float(ordered[last]))
    return least


def _with_logprobs(token: int, logits: Floats, settings: Sampling) -> Choice:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = _most_likely(logprobs, settings.top_logprobs) if settings.top_logprobs else None
    has_logit = token < len(logprobs)  # a prompt can hold tokens that the model only reads
    return Choice(token, float(logprobs[token]) if has_logit else None, top)


def _most_likely(logprobs: Floats, count: int) -> dict[int, float]:
    count = min(count, len(logprobs))
    least = np.partition(logprobs, -count)[-count]
    candidates = np.flatnonzero((logprobs >= least) & (logprobs > -np.inf))
    ranked = candidates[np.argsort(-logprobs[candidates], kind="stable")[:count]]
    return dict(zip(ranked.tolist(), logprobs[ranked].tolist(), strict=True))
