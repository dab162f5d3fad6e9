"""What comes out of an engine."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from lorakit.base.events import FinishReason

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished answer. Only an engine makes one.

    An end token is in `token_ids` but not in `text`, and so are the tokens of a stop string and of `tool_calls`.
    Log-probabilities are from the raw distribution, before temperature, penalties and biases.
    """

    id: str
    text: str
    token_ids: list[int] = field(repr=False)
    prompt_token_ids: list[int] = field(repr=False)
    finish_reason: FinishReason
    adapter: str | dict[str, float] | None
    cached_tokens: int
    first_token_seconds: float | None
    total_seconds: float
    logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape, as messages hold them
    error: str | None = None
    drafted: list[int] = field(default_factory=list, repr=False, compare=False)  # indices of accepted guesses
    token_texts: list[str] | None = field(default=None, repr=False, compare=False)  # each token's share of `text`
    _thumbnails: InitVar[Sequence[bytes]] = ()  # for the views, and no field, so that `asdict` gives JSON

    def __post_init__(self, _thumbnails: Sequence[bytes]) -> None:
        object.__setattr__(self, "_thumbnails", _thumbnails)

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_token_ids)

    def _repr_html_(self) -> str:
        from lorakit.display.completion import completion_html

        return completion_html(self)

    def __rich__(self) -> "RenderableType":
        from lorakit.display.completion import completion_rich

        return completion_rich(self)


def thumbnails_of(completion: Completion) -> list[bytes]:
    """A small JPEG of each image of its request."""
    return list(vars(completion)["_thumbnails"])


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in answer number `index` of a stream. The last delta of each carries the `completion`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    completion: Completion | None = None
