"""Chooses a token from one row of logits.

The choice depends on the row, the tokens before it and the seed, and on nothing else: not on
neighbours in the batch, and not on how often the position has been computed.
"""

import numpy as np
from numpy.typing import NDArray

from lorakit.engine.sequence import Choice, Sequence
from lorakit.errors import GenerationError
from lorakit.kernels.backend import Floats
from lorakit.request import Sampling

# Lower temperatures would be zero in float32.
LEAST_TEMPERATURE = 1e-30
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
    """A race in which each token's time is exponential noise over its weight: the winner is a fair draw."""
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((scores - scores.max()) / max(sampling.temperature, LEAST_TEMPERATURE))
    kept = _keep(weights, sampling)
    noise = np.random.default_rng([position, seed]).standard_exponential(len(weights), dtype=np.float32)
    with np.errstate(over="ignore"):
        return int(kept[np.argmin(noise[kept] / weights[kept])])


def _keep(weights: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """top_k, top_p and min_p in transformers' order. The highest weight is 1, and ties stay together."""
    least = max(sampling.min_p, float(np.finfo(np.float32).tiny))
    leaders = weights
    if 0 < sampling.top_k < len(weights):
        leaders = np.partition(weights, -sampling.top_k)[-sampling.top_k :]
        least = max(least, float(leaders[0]))
    if sampling.top_p < 1:
        ordered = np.sort(leaders)[::-1]
        mass = np.cumsum(ordered, dtype=np.float64)
        least = max(least, float(ordered[np.searchsorted(mass, sampling.top_p * mass[-1])]))
    return np.flatnonzero(weights >= least)


def _most_likely(logprobs: Floats, count: int) -> dict[int, float]:
    count = min(count, len(logprobs))
    candidates = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    ranked = candidates[np.argsort(-logprobs[candidates], kind="stable")[:count]]
    return dict(zip(ranked.tolist(), logprobs[ranked].tolist(), strict=True))
