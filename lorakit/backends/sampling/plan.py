"""What to sample from a step's logits, and the rules that hold wherever that is done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lorakit.base.errors import GenerationError
from lorakit.base.sampling import Choice
from lorakit.base.settings import Sampling

# Lower temperatures would be zero in float32.
LEAST_TEMPERATURE = 1e-30
# A penalty stops here. An infinite score would make NaN of every weight in its row.
LARGEST_SCORE = float(np.finfo(np.float32).max)

NO_TOKEN_FITS = "The answer cannot go on within its schema: the model has no token that fits."
NOT_FINITE = (
    "The model's scores became NaN or infinite. Check the adapter's weights and lora_alpha, or try dtype='float32'."
)

# Takes the drafts that precede a row and the size of the vocabulary. May raise a GenerationError.
AllowedTokens: TypeAlias = Callable[[tuple[int, ...], int], NDArray[np.bool_]]
# An error is a value here, because it concerns one request and not the step.
RowResult: TypeAlias = Choice | GenerationError


@dataclass(slots=True)
class Sampled:
    """What a step gave one request."""

    prompt_scores: list[Choice]
    choices: list[Choice]  # one for each draft that matched, and then one more
    error: GenerationError | None = None


@dataclass(slots=True)
class RequestPlan:
    """One request's rows of logits: first those that score its prompt, then those that choose."""

    settings: Sampling
    seed: int
    tokens: Sequence[int]  # the prompt, then the answer so far
    prompt_length: int
    end_tokens: frozenset[int]
    vocabulary_size: int  # columns beyond it are tokens that a neighbour's adapter added
    positions: range  # of the tokens that the rows predict
    drafts: tuple[int, ...] = ()  # guesses at what follows `tokens`
    allowed_tokens: AllowedTokens | None = None

    def rows(self) -> Iterator["LogitRow"]:
        known = len(self.tokens)
        for position in self.positions:
            if position < known:
                yield LogitRow(self, position, (), self.tokens[position])
            else:
                yield LogitRow(self, position, self.drafts[: position - known], None)

    def collect(self, results: Iterable[RowResult]) -> Sampled:
        """Each row is sampled as if the drafts before it were right, so stop at the first that is not.

        `results` is read no further than that, which lets a sampler skip the remaining rows.
        """
        sampled = Sampled([], [])
        for position, result in zip(self.positions, results, strict=True):
            if isinstance(result, GenerationError):
                return Sampled([], [], result)
            depth = position - len(self.tokens)
            if depth < 0:
                sampled.prompt_scores.append(result)
                continue
            sampled.choices.append(result)
            matches_draft = depth < len(self.drafts) and self.drafts[depth] == result.token
            if not matches_draft or result.token in self.end_tokens:
                break
        return sampled


@dataclass(slots=True)
class LogitRow:
    """One row of logits: the token that it predicts, and for whom."""

    request: RequestPlan
    position: int
    drafts: tuple[int, ...]  # those that precede it
    given: int | None  # the prompt's token at this position, which is scored and not chosen

    @property
    def needs_logprobs(self) -> bool:
        return self.given is not None or self.request.settings.logprobs

    def barred_tokens(self) -> list[int]:
        """The end tokens, while the answer is below `min_tokens`. They yield if a grammar allows no other."""
        request = self.request
        if self.position - request.prompt_length >= request.settings.min_tokens:
            return []
        return [token for token in request.end_tokens if token < request.vocabulary_size]

    def earlier_tokens(self, start: int = 0) -> NDArray[np.int64]:
        """The tokens from `start` up to this row, but for those that have no logit.

        A model can read tokens that it never writes, such as the placeholder of an image.
        """
        tokens = np.array([*self.request.tokens[start:], *self.drafts], np.int64)
        return tokens[tokens < self.request.vocabulary_size]

    def answer_penalties(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The answer's distinct tokens, and what presence and frequency take off each one's score."""
        settings = self.request.settings
        answer = self.earlier_tokens(self.request.prompt_length)
        tokens, counts = np.unique(answer, return_counts=True)
        return tokens, settings.presence_penalty + settings.frequency_penalty * counts


# The requests of a step, in the order of their rows.
SamplingPlan: TypeAlias = Sequence[RequestPlan]
