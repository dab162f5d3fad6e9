"""All that the routes need from whatever runs the model. Arguments, results and errors can be pickled."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from lorakit.results import Delta

if TYPE_CHECKING:
    from prometheus_client import Metric

Json: TypeAlias = dict[str, Any]
# A name of the base or of an adapter, a blend, or None for the default.
ModelChoice: TypeAlias = str | dict[str, float] | None


@dataclass(frozen=True, kw_only=True)
class Job:
    """Answer number `index` is to prompt number `index // copies`."""

    prompts: list[Any]  # texts or lists of token ids, or with `chat` lists of messages
    model: ModelChoice
    settings: Json  # the engine's
    chat: bool = False
    copies: int = 1  # each has the seed after that of the one before
    streaming: bool = False  # without it, an answer comes as one piece
    spell_prompt: bool = False
    truncate: int | None = None  # keep only so many of a text's last tokens


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    spelling: bytes  # which may be part of a character
    special: bool
    logprob: float | None = None
    alternatives: tuple[Token, ...] = ()  # the likeliest at its position, in order

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Piece:
    """A delta, with its tokens spelled by the tokenizer of its adapter."""

    delta: Delta
    tokens: list[Token] = field(default_factory=list)  # if the job asks for logprobs
    prompt: list[Token] = field(default_factory=list)  # in an answer's first piece, if the job has spell_prompt
    queue_seconds: float | None = None


class Run(Protocol):
    """A job that has been accepted. Iterating raises if an answer fails."""

    @property
    def ids(self) -> list[str]: ...

    @property
    def model(self) -> str:
        """The adapter's name, or the base's."""

    def __aiter__(self) -> AsyncIterator[Piece]: ...

    def close(self) -> None:
        """Cancel what has not finished."""


@dataclass(frozen=True, kw_only=True)
class Description:
    model: str
    dtype: str
    device: str
    max_model_len: int
    kv_cache_tokens: int


class Service(Protocol):
    """What a user can act on is raised as a `LorakitError`."""

    async def describe(self) -> Description: ...

    async def submit(self, job: Job) -> Run:
        """Check the whole job, bind it to its adapter's version, and start it."""

    async def tokenize(self, text: str, model: ModelChoice) -> list[tuple[int, int, int]]:
        """Each token's id, and where in the text it starts and stops."""

    async def adapters(self) -> list[str]: ...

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
