"""The settings of a request."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

from lorakit.base.checks import Checker
from lorakit.base.declaration import Settings, setting
from lorakit.base.errors import RequestError
from lorakit.base.keywords import ChatKeywords
from lorakit.base.setting_values import (
    CHOICES,
    CONTINUED_FIELD,
    FACTOR,
    LOGIT_BIAS,
    LOGPROBS_MODE,
    PATTERN,
    PENALTY,
    SCHEMA,
    SEED,
    STOP,
    STOP_TOKENS,
    TOP_K,
)
from lorakit.base.signatures import with_keywords
from lorakit.base.value_types import BOOLEAN, TEMPLATE_VARIABLES, TEXT, checked_later, number, whole

# Far higher, and tokens would weigh the same in float32, so that top_k and top_p kept them all.
_HIGHEST_TEMPERATURE = 100
_MOST_ANSWERS = 1024
# Of chat templates. Clients send these to every model.
WELL_KNOWN_VARIABLES = ("enable_thinking", "reasoning_effort")
_CONSTRAINTS = ("json_schema", "choice", "regex")


class DefaultLimit(int):
    """A `max_tokens` that the user did not choose, so it shrinks to fit the context and is never refused."""


DEFAULT_MAX_TOKENS = DefaultLimit(512)  # of the command line and of `compare`


def _parse_max_tokens(check: Checker, name: str, value: object) -> int:
    return value if isinstance(value, DefaultLimit) else check.whole(name, value, 0)


_MAX_TOKENS = replace(whole(0), parse=_parse_max_tokens)


@dataclass(frozen=True)
class RequestSettings(Settings):
    error = RequestError
    noun = "setting"


@dataclass(frozen=True)
class Inputs(RequestSettings):
    """What any request can bring beside its prompt."""

    adapter: object = setting(
        None,
        checked_later("str | Mapping[str, float]"),
        "The name of the adapter that answers, or a dict of names and weights to blend. "
        'None is the base model, and so is "base" unless an adapter has that name.',
        shown="the base model",
        page="adapters.md",
    )
    images: object = setting(
        None,
        checked_later("Any"),
        "Pillow images, paths or bytes, for a model that can see.",
        page="vision.md",
    )
    n: int | None = setting(
        None,
        whole(1, _MOST_ANSWERS),
        "Give so many answers, as a list. They share the work on the prompt, and answer i has seed + i.",
        shown="one answer",
    )


@dataclass(frozen=True)
class ChatInputs(RequestSettings):
    """What only the chat template can use."""

    system: object = setting(
        None,
        checked_later("str"),
        "The system message.",
    )
    tools: object = setting(
        None,
        checked_later("Sequence[Mapping[str, Any] | Callable[..., object]]"),
        "Functions that the model may call: Python's own, or described in OpenAI's format.",
        page="tools.md",
    )
    tool_choice: object = setting(
        None,
        checked_later("str | Mapping[str, Any] | Callable[..., object]"),
        "Whether the model must call a tool: auto, none, required, or one of the functions.",
        shown="auto",
        page="tools.md",
    )
    parallel_tool_calls: object = setting(
        None,
        checked_later("bool"),
        "Whether one answer may hold several calls.",
        shown="on",
        page="tools.md",
    )
    chat_template_kwargs: Mapping[str, Any] = setting(
        {},
        TEMPLATE_VARIABLES,
        'Variables for the chat template, such as {"enable_thinking": false}. They are added to those of the engine.',
        page="prompts.md",
    )
    continue_final_message: bool | str = setting(
        False,
        CONTINUED_FIELD,
        "Leave the last message open, so that the answer goes on with its text.",
        page="prompts.md",
    )
    add_generation_prompt: bool | None = setting(
        None,
        BOOLEAN,
        "End the prompt with the start of a new turn of the assistant.",
        shown="on, but a conversation that ends with the assistant's turn must say",
        page="prompts.md",
    )


@dataclass(frozen=True)
class Sampling(RequestSettings):
    """How an answer's tokens are chosen, when it ends, and what is reported about it."""

    max_tokens: int | None = setting(
        None,
        _MAX_TOKENS,
        "The most new tokens. A number that cannot fit is refused. With prompt_logprobs, 0 only scores the prompt.",
        shown="as many as fit the context and the KV cache",
    )
    min_tokens: int = setting(
        0,
        whole(0),
        "No end token or stop string ends the answer before it has this many tokens.",
    )
    temperature: float = setting(
        0.0,
        number(0, _HIGHEST_TEMPERATURE),
        "How freely tokens are sampled. 0 always takes the likeliest one.",
    )
    top_p: float = setting(
        1.0,
        number(0, 1),
        "Sample only from the likeliest tokens that add up to this probability.",
    )
    top_k: int = setting(
        0,
        TOP_K,
        "Sample only from this many of the likeliest tokens.",
        shown="all",
    )
    min_p: float = setting(
        0.0,
        number(0, 1),
        "Drop each token whose probability is below this share of the likeliest one's.",
    )
    seed: int | None = setting(
        None,
        SEED,
        "Makes sampling repeatable, whatever else is in the batch.",
        shown="random",
    )
    stop: tuple[str, ...] = setting(
        (),
        STOP,
        "End the answer when it has one of these strings. That string is left out of its text.",
    )
    stop_token_ids: tuple[int, ...] = setting(
        (),
        STOP_TOKENS,
        "End the answer at one of these tokens too. That token is left out of its text.",
    )
    ignore_eos: bool = setting(
        False,
        BOOLEAN,
        "Go on past the model's end tokens.",
    )
    skip_special_tokens: bool | None = setting(
        None,
        BOOLEAN,
        "Leave special tokens out of the answer's text. The token that ends it is always left out.",
        shown="all but those that the adapter added",
    )
    repetition_penalty: float = setting(
        1.0,
        FACTOR,
        "Above 1, discourages tokens that are already in the prompt or the answer, as in transformers.",
    )
    presence_penalty: float = setting(
        0.0,
        PENALTY,
        "Subtracted from the score of each token that is already in the answer, as at OpenAI.",
    )
    frequency_penalty: float = setting(
        0.0,
        PENALTY,
        "Subtracted from a token's score once for each time that it is already in the answer, as at OpenAI.",
    )
    logit_bias: Mapping[int, float] = setting(
        {},
        LOGIT_BIAS,
        "Maps token ids to amounts that are added to their scores.",
    )
    logprobs: bool = setting(
        False,
        BOOLEAN,
        "Report each new token's log-probability, from before temperature, penalties and biases.",
    )
    prompt_logprobs: bool = setting(
        False,
        BOOLEAN,
        "Report each prompt token's log-probability. The whole prompt is then computed, even if it is cached.",
    )
    top_logprobs: int = setting(
        0,
        whole(0),
        "Also report this many of the likeliest tokens at each position.",
    )
    logprobs_mode: str = setting(
        "raw_logprobs",
        LOGPROBS_MODE,
        "processed_logprobs scores each new token by the distribution that it was drawn from: after biases, "
        "penalties, constraints, temperature and the filters. The prompt's scores stay raw.",
    )
    cache_salt: str | None = setting(
        None,
        TEXT,
        "Share cached prefixes only with requests that have the same salt.",
    )
    json_schema: str | None = setting(  # as JSON text, once parsed
        None,
        SCHEMA,
        "Answer in JSON that fits this JSON Schema. In Python it can be a pydantic class.",
        page="structured.md",
    )
    choice: tuple[str, ...] | None = setting(
        None,
        CHOICES,
        "Answer with exactly one of these strings.",
        page="structured.md",
    )
    regex: str | None = setting(
        None,
        PATTERN,
        "Answer with text that matches this regular expression from start to end.",
        page="structured.md",
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        sampling = super().parse(given)
        if sampling.max_tokens == 0 and not sampling.prompt_logprobs:
            message = "max_tokens must be at least 1, unless prompt_logprobs asks only for scores."
            raise RequestError(message, field="max_tokens")
        if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
            message = f"min_tokens is {sampling.min_tokens}, but max_tokens is only {sampling.max_tokens}. Raise that."
            raise RequestError(message, field="min_tokens")
        if len(sampling.constraints) > 1:
            message = f"An answer takes one constraint, and this has {' and '.join(sampling.constraints)}. Keep one."
            raise RequestError(message, field=sampling.constraints[-1])
        return replace(sampling, logprobs=True) if sampling.top_logprobs else sampling

    @property
    def constraints(self) -> list[str]:
        """The names of the settings that hold the answer to a form. Once parsed, there is at most one."""
        return [name for name in _CONSTRAINTS if getattr(self, name) is not None]

    @property
    def processes_logprobs(self) -> bool:
        return self.logprobs and self.logprobs_mode == "processed_logprobs"

    def end_tokens(self, of_model: frozenset[int]) -> frozenset[int]:
        """The tokens that end this answer."""
        chosen = frozenset(self.stop_token_ids)
        return chosen if self.ignore_eos else chosen | of_model


GENERATE_SETTINGS = {**Inputs.declared(), **Sampling.declared()}
CHAT_SETTINGS = {**Inputs.declared(), **ChatInputs.declared(), **Sampling.declared()}


def check_setting_names(given: Collection[str], known: Collection[str]) -> None:
    for name in WELL_KNOWN_VARIABLES:  # transformers takes these as keywords
        if name in given:
            example = f'chat_template_kwargs={{"{name}": ...}}'
            raise RequestError(f"{name} is a variable of the chat template. Give it as {example}.")
    Checker(RequestError).names("setting", given, known)


class Request:
    """One item of a batch: a prompt or a conversation, with settings of its own."""

    @with_keywords(CHAT_SETTINGS)
    def __init__(self, prompt: Any, **settings: Unpack[ChatKeywords]) -> None:
        """A setting given here overrides the call's. None means "not given", but `adapter=None` is the base model."""
        self.prompt = prompt
        self.settings: dict[str, Any] = dict(settings)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"Request({self.prompt!r}{settings})"
