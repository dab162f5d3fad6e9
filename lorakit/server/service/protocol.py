"""All that the routes need from whatever runs the model. Arguments, results and errors can be pickled."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from lorakit.base.events import TaskName
from lorakit.results import Classification, Delta
from lorakit.server.limits import MOST_ANSWERS
from lorakit.server.service.tokens import NO_TOKENS, Tokens, TokenSpans

if TYPE_CHECKING:
    from prometheus_client import Metric

    from lorakit.backends.protocol import Floats

Json: TypeAlias = dict[str, Any]
# A name of the base or of an adapter, a blend, or None for the default.
ModelChoice: TypeAlias = str | dict[str, float] | None


@dataclass(frozen=True, kw_only=True)
class Job:
    """What one request asks of the model. Answer number `index` is to prompt number `index // copies`."""

    prompts: list[Any]  # texts or lists of token ids, or with `chat` lists of messages
    model: ModelChoice
    settings: Json  # the engine's
    task: TaskName = "generate"
    chat: bool = False
    copies: int = 1  # each has the seed after that of the one before
    streaming: bool = False  # without it, an answer comes as one piece
    truncate: int | None = None  # keep only so many of a text's last tokens
    with_prompt_tokens: bool = False
    with_prompt_offsets: bool = False
    # These can make it slow to prepare, so it must not hold up ordinary jobs.
    is_large: bool = False
    has_images: bool = False

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.copies

    @property
    def seats(self) -> int:
        """OpenAI's clients send more texts to embed than a request may have answers. They end in a step or so."""
        return self.answers if self.task == "generate" else min(self.answers, MOST_ANSWERS)


@dataclass(frozen=True, slots=True)
class Piece:
    """A delta, with its tokens decoded by the tokenizer of its adapter. Only an answer's first has the prompt."""

    delta: Delta
    tokens: Tokens = NO_TOKENS  # if the job asks for logprobs
    prompt: Tokens = NO_TOKENS
    prompt_offsets: Sequence[int] | None = None  # where each token starts in a text, if its tokenizer can tell
    queue_seconds: float | None = None
    result: Classification | Floats | None = None  # of a job that classifies or embeds


class Run(Protocol):
    """A job that has been accepted. Iterating raises if an answer fails."""

    @property
    def ids(self) -> list[str]: ...

    @property
    def model(self) -> str:
        """The adapter's name, or the base's."""

    @property
    def prompt_lengths(self) -> list[int]:
        """In tokens, for each answer."""

    def __aiter__(self) -> AsyncIterator[Piece]: ...

    def close(self) -> None:
        """Cancel what has not finished."""


@dataclass(frozen=True, kw_only=True)
class Description:
    model: str
    task: TaskName  # what the base is for
    default_adapter: str | None  # the one that was given in the model's place
    dtype: str
    device: str
    max_model_len: int
    kv_cache_tokens: int


class Service(Protocol):
    """What a user can act on is raised as a `LorakitError`."""

    async def describe(self) -> Description: ...

    async def submit(self, job: Job) -> Run:
        """Check the whole job, bind it to its adapter's version, and start it. Cancelling stops the preparation."""

    async def count_tokens(self, job: Job) -> int:
        """Of its one prompt, whether or not that fits the context. Nothing runs."""

    async def tokenize(self, text: str, model: ModelChoice) -> TokenSpans: ...

    async def adapter_tasks(self) -> dict[str, TaskName | None]:
        """Each adapter's name, and what it is for, if that is known."""

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        """`source` comes from the network. None means where the adapter came from before."""

    async def unload(self, name: str) -> None: ...

    async def problem(self) -> str | None:
        """Why no request can make progress, if that is so."""

    async def metrics(self) -> list[Metric]: ...

    async def events(self, limit: int) -> list[Json]:
        """The newest, in order."""

    async def explain(self, request_id: str) -> str: ...

    def give_up(self) -> None:
        """End every run with `ClosedError`, and take no more."""
