"""What the views draw. Whoever wants something drawn fills these in, so no view knows an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Answer:
    adapter: str  # as it is to be shown
    text: str
    reasoning: str | None = None
    token_texts: list[str] | None  # each token's share of `text`
    logprobs: list[float] | None
    drafted: list[int]  # indices of the tokens that were accepted guesses
    tool_calls: list[tuple[str, str]]  # each a name and its arguments
    thumbnails: Sequence[bytes]  # a JPEG of each image in the prompt
    new_tokens: int
    prompt_tokens: int
    cached_tokens: int
    seconds: float
    ending: str


class AnswerColumn(NamedTuple):
    answer: Answer
    departure: int | None  # the first token that differs from the reference answer's


@dataclass(frozen=True, slots=True)
class PhaseInterval:
    phase: str
    start: float
    seconds: float

    @property
    def stop(self) -> float:
        return self.start + self.seconds


@dataclass(frozen=True, kw_only=True)
class RequestActivity:
    """One request in a timeline. Times are in seconds since the epoch."""

    request_id: str
    adapter: str  # as it is to be shown
    start: float
    stop: float
    is_finished: bool
    prompt_tokens: int | None
    cached_tokens: int | None
    intervals: Sequence[PhaseInterval]
    hit_time: float | None  # when it reused a prefix
    preemption_times: list[float]

    @property
    def seconds(self) -> float:
        return self.stop - self.start


class CacheSample(NamedTuple):
    """The KV cache in blocks, from the start of a step until the start of the next."""

    start: float
    in_use: int
    cached: int
    total: int


class Activity(NamedTuple):
    """All that a timeline shows."""

    requests: list[RequestActivity]
    cache_samples: list[CacheSample]
    eviction_times: list[float]


@dataclass(frozen=True, kw_only=True)
class TraceSummary:
    model: str
    heading: str
    totals: list[str]
    activity: Activity
    notes: list[str]


class Explanation(NamedTuple):
    heading: str
    text: str
