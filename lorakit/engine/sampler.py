"""Chooses a token from one row of logits.

The choice depends on the row, the tokens before it and the seed, and on nothing else: not on
neighbours in the batch, and not on how often the position has been computed.
"""

import numpy as np
from numpy.typing import NDArray

from lorakit.backends.protocol import Floats
from lorakit.base.errors import GenerationError
from lorakit.base.settings import Sampling
from lorakit.engine.sequence import Choice, Sequence

# Lower temperatures would be zero in float32.
LEAST_TEMPERATURE = 1e-30
_LEAST_NOISE = 1e-300
_RUN_TOKENS = 256
NO_TOKEN_FITS = "The answer cannot go on within its schema: the model has no token that fits."
NOT_FINITE = (
    "The model's scores became NaN or infinite. Check the adapter's weights and lora_alpha, or try dtype='float32'."
)


def choose(logits: Floats, best: int, sequence: Sequence, drafts: tuple[int, ...]) -> Choice:
    """`best` is the index of the highest logit, which the caller has found already. `drafts` precede the row."""
    sampling = sequence.sampling
    scores = _adjust(logits, sequence, drafts)
    if sequence.grammar:
        scores = np.where(sequence.grammar.allowed(drafts, len(scores)), scores, np.float32(-np.inf))
        if scores.max() == -np.inf:
            raise GenerationError(NO_TOKEN_FITS)
    if sampling.temperature > 0:
        token = _draw(scores, sampling, sequence.seed, len(sequence.tokens) + len(drafts))
    else:
        token = best if scores is logits else int(scores.argmax())
    return score(logits, token, sampling) if sampling.logprobs else Choice(token)


def score(logits: Floats, token: int, sampling: Sampling) -> Choice:
    logprobs = log_softmax(logits)
    top = _most_likely(logprobs, sampling.top_logprobs) if sampling.top_logprobs else None
    # Mllama's image token is in prompts, and not among the logits.
    return Choice(token, float(logprobs[token]) if token < len(logprobs) else None, top)


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _adjust(logits: Floats, sequence: Sequence, drafts: tuple[int, ...]) -> Floats:
    """Biases, then penalties. The repetition penalty counts the prompt too; the others count the answer."""
    sampling = sequence.sampling
    counts_answer = bool(sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated > 0
    if not (sampling.logit_bias or sampling.repetition_penalty != 1 or counts_answer):
        return logits
    scores, tokens = logits.copy(), [*sequence.tokens, *drafts]
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(tokens)
        seen = seen[seen < len(scores)]
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if counts_answer:
        said, counts = np.unique(tokens[sequence.prompt_length :], return_counts=True)
        scores[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return scores


def _draw(scores: Floats, sampling: Sampling, seed: int, position: int) -> int:
    """First a run of neighbouring tokens, and then one of them: noise for every token would cost far more."""
    weights = scores - scores.max()
    with np.errstate(over="ignore", under="ignore"):
        weights /= max(sampling.temperature, LEAST_TEMPERATURE)
        np.exp(weights, out=weights)
    if least := _least_weight(weights, sampling):
        weights *= weights >= least
    runs = np.add.reduceat(weights, np.arange(0, len(weights), _RUN_TOKENS))
    # The runs' noise comes last, so that a draft model with another vocabulary size gets the same.
    noise = np.random.default_rng([position, seed]).standard_exponential(_RUN_TOKENS + len(runs))
    first = _RUN_TOKENS * _race(runs, noise[_RUN_TOKENS:])
    return first + _race(weights[first : first + _RUN_TOKENS], noise)


def _race(weights: Floats, noise: NDArray[np.float64]) -> int:
    """The highest weight over exponential noise is a fair draw, and one that a small change of them seldom alters."""
    return int(np.argmax(weights / np.maximum(noise[: len(weights)], _LEAST_NOISE)))


def _least_weight(weights: Floats, sampling: Sampling) -> float:
    """top_k, top_p and min_p in transformers' order. The highest weight is 1, and ties stay together."""
    least, leaders = sampling.min_p, weights
    if 0 < sampling.top_k < len(weights):
        leaders = np.partition(weights, -sampling.top_k)[-sampling.top_k :]
        least = max(least, float(leaders[0]))
    if sampling.top_p < 1:
        total = leaders.sum(dtype=np.float64)
        # All the lighter ones together weigh less than what top_p drops, so they need no sorting.
        ordered = np.sort(leaders[leaders >= float((1 - sampling.top_p) * total / len(leaders))])[::-1]
        last = np.searchsorted(np.cumsum(ordered, dtype=np.float64)[:-1], sampling.top_p * total)
        least = max(least, float(ordered[last]))
    return least


def _most_likely(logprobs: Floats, count: int) -> dict[int, float]:
    count = min(count, len(logprobs))
    candidates = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    ranked = candidates[np.argsort(-logprobs[candidates], kind="stable")[:count]]
    return dict(zip(ranked.tolist(), logprobs[ranked].tolist(), strict=True))
