"""What comes out of an engine."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from lorakit.base.events import FinishReason
from lorakit.display.records import Answer
from lorakit.display.wording import adapter_label

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished answer. Only an engine makes one.

    `token_ids` also holds what `text` leaves out: an end token, a stop string, `reasoning` and `tool_calls`.
    Log-probabilities are from the raw distribution, before temperature, penalties and biases,
    unless `logprobs_mode` says otherwise.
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
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape
    reasoning: str | None = None  # the thought before the answer, if there was one
    reasoning_tokens: int = field(default=0, repr=False)  # how many of `token_ids` it took, with its markers
    adapter_version: str | None = field(default=None, repr=False)  # a hash of the weights that answered
    stop_string: str | None = field(default=None, repr=False)  # the one that ended it
    error: str | None = None
    # The indices of the tokens that speculation guessed.
    drafted: list[int] = field(default_factory=list, repr=False, compare=False)
    # Each token's share of `text`.
    token_texts: list[str] | None = field(default=None, repr=False, compare=False)
    # A small JPEG of each image, for the views. It is no field, so that `asdict` gives plain JSON.
    _thumbnails: InitVar[Sequence[bytes]] = ()

    def __post_init__(self, _thumbnails: Sequence[bytes]) -> None:
        object.__setattr__(self, "_thumbnails", _thumbnails)

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_token_ids)

    def _repr_html_(self) -> str:
        from lorakit.display.answer import answer_html  # which brings rich

        return answer_html(as_answer(self))

    def __rich__(self) -> "RenderableType":
        from lorakit.display.answer import answer_rich

        return answer_rich(as_answer(self))


def as_answer(completion: Completion) -> Answer:
    """What the views draw of it."""
    functions = [call["function"] for call in completion.tool_calls]
    return Answer(
        adapter=adapter_label(completion.adapter),
        text=completion.text,
        reasoning=completion.reasoning,
        token_texts=completion.token_texts,
        logprobs=completion.logprobs,
        drafted=completion.drafted,
        tool_calls=[(function["name"], function["arguments"]) for function in functions],
        thumbnails=vars(completion)["_thumbnails"],
        new_tokens=len(completion.token_ids),
        prompt_tokens=completion.prompt_tokens,
        cached_tokens=completion.cached_tokens,
        seconds=completion.total_seconds,
        ending=f"error: {completion.error}" if completion.error else completion.finish_reason,
    )


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in answer number `index` of a stream. Its last delta carries the `completion`.

    `reasoning` comes before `text`. `tool_calls` are pieces, as OpenAI streams them: a call's first has its
    `index`, `id`, `type` and `function.name`, and each later one its `index` and more of `function.arguments`.
    """

    index: int
    text: str
    token_ids: list[int]
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    completion: Completion | None = None


@dataclass(frozen=True, kw_only=True)
class Classification:
    """What a classifier or a reward model makes of one text.

    `label` has the highest logit. `scores` are by label: a softmax of the `logits`, a sigmoid of each for a
    multi-label head or one with a single output, and the logits themselves for a regression.
    """

    id: str = field(repr=False, compare=False)
    label: str
    scores: dict[str, float]
    logits: list[float]
    adapter: str | None
    prompt_token_ids: list[int] = field(repr=False)
    cached_tokens: int = field(repr=False, compare=False)
