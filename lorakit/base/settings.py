"""The settings of a request."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError, first_line

# Far beyond any use, and small enough that no score overflows float32.
_LARGEST_ADJUSTMENT = 1e9
# Far higher, and tokens would weigh the same in float32, so that top_k and top_p kept them all.
_HIGHEST_TEMPERATURE = 100
# Stop strings are matched during the step, on everyone's time.
_MOST_STOPS, _LONGEST_STOP = 256, 1024
# Bounds on a schema, and so on the time that compiling it takes.
_LONGEST_SCHEMA, _DEEPEST_JSON = 100_000, 64

_check = Checker(RequestError)


class Request:
    """One item of a batch. The settings given here, `adapter=None` too, win over the call's."""

    def __init__(self, prompt: Any, **settings: Any) -> None:
        self.prompt = prompt
        self.settings = settings

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"Request({self.prompt!r}{settings})"


class DefaultLimit(int):
    """A `max_tokens` that the user did not choose, so it shrinks to fit the context and is never refused."""


DEFAULT_MAX_TOKENS = DefaultLimit(512)  # of the command line and of `compare`


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_logprobs: int = 0
    cache_salt: str | None = None
    json_schema: str | None = None  # as JSON text

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        """Check the settings. One that is None keeps its default."""
        _check.names("setting", settings, [setting.name for setting in fields(cls)])
        parsed = {name: _parse(name, value) for name, value in settings.items() if value is not None}
        if parsed.get("top_logprobs"):
            parsed["logprobs"] = True
        if parsed.get("max_tokens") == 0 and not parsed.get("prompt_logprobs"):
            raise RequestError("max_tokens must be at least 1, unless prompt_logprobs asks only for scores.")
        return cls(**parsed)


def _parse(name: str, value: Any) -> Any:
    match name:
        case "max_tokens" if isinstance(value, DefaultLimit):
            return value
        case "max_tokens" | "top_logprobs":
            return _check.whole(name, value, 0)
        case "top_k":  # other engines spell "no limit" as -1
            return max(_check.whole(name, value, -1), 0)
        case "seed":
            return _check.whole(name, value, -(2**63), 2**64 - 1) % 2**64
        case "temperature":
            return _check.number(name, value, 0, _HIGHEST_TEMPERATURE)
        case "top_p" | "min_p":
            return _check.number(name, value, 0, 1)
        case "repetition_penalty":
            return _check.number(name, value, 1 / _LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT)
        case "presence_penalty" | "frequency_penalty":
            return _check.number(name, value, -_LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT)
        case "stop":
            return _parse_stop(value)
        case "logit_bias":
            return _parse_logit_bias(value)
        case "cache_salt":
            return _check.text(name, value)
        case "json_schema":
            return json_object_text(name, value)
    return _check.flag(name, value)


def _parse_stop(value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Collection) or isinstance(strings, Mapping):
        raise _check.refuse("stop", "a string or a list of strings", value)
    stops = tuple(_check.text("A stop string", string) for string in strings)
    if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
        raise RequestError(f"stop takes at most {_MOST_STOPS} strings, of at most {_LONGEST_STOP} characters each.")
    if "" in stops:
        raise RequestError("A stop string cannot be empty: it would end every answer at once.")
    return stops


def _parse_logit_bias(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _check.refuse("logit_bias", "a dict from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        from_json = isinstance(key, str) and key.isdecimal() and len(key) < 20  # its keys are always strings
        token = _check.whole("A token id in logit_bias", int(key) if from_json else key, 0)
        biases[token] = _check.number(f"logit_bias[{token}]", bias, -_LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT)
    return biases


def json_object_text(name: str, value: object, longest: int | None = _LONGEST_SCHEMA) -> str:
    """A dict, or the JSON text of one, as checked JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        if not isinstance(parsed, dict):
            raise TypeError(f"it is of type {type(parsed).__name__}")
        text = json.dumps(parsed, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be a JSON object, as a dict or as text: {first_line(error)}.") from None
    if longest and len(text) > longest:
        raise RequestError(f"{name} has {len(text)} characters, and may have {longest}. Shorten it.")
    level: list[Any] = [parsed]
    for _ in range(_DEEPEST_JSON):
        parts = (part for each in level for part in (each.values() if isinstance(each, dict) else each))
        level = [part for part in parts if isinstance(part, dict | list | tuple)]
    if level:
        raise RequestError(f"{name} is nested more than {_DEEPEST_JSON} levels deep. Flatten it.")
    return _check.text(name, text)
