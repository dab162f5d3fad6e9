"""The types of value that only a request's settings take."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.declaration import ValueType
from lorakit.base.errors import RequestError, first_line
from lorakit.base.json_text import json_object_text
from lorakit.base.value_types import BOOLEAN, choice, number, whole

# Far beyond any use, and small enough that no score overflows float32.
_LARGEST_ADJUSTMENT = 1e9
# Stop strings are matched during the step, on everyone's time.
_MOST_STOPS = 256
_LONGEST_STOP = 1024
# These bound the time that compiling takes.
_MOST_CHOICES = 10_000
_MOST_CHARACTERS = 100_000
_LONGEST_PATTERN = 10_000

_INLINE_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s", re.MULTILINE: "m", re.VERBOSE: "x", re.ASCII: "a"}


def _parse_top_k(check: Checker, name: str, value: object) -> int:
    return max(check.whole(name, value, -1), 0)  # other engines spell "no limit" as -1


def _parse_seed(check: Checker, name: str, value: object) -> int:
    return check.whole(name, value, -(2**63), 2**64 - 1) % 2**64


def _parse_stop(check: Checker, name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Collection) or isinstance(strings, Mapping):
        raise check.refuse(name, "a string or a list of strings", value)
    stops = tuple(check.text("A stop string", string) for string in strings)
    if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
        raise RequestError(f"stop takes at most {_MOST_STOPS} strings, of at most {_LONGEST_STOP} characters each.")
    if "" in stops:
        raise RequestError("A stop string cannot be empty: it would end every answer at once.")
    return stops


def _parse_logit_bias(check: Checker, name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise check.refuse(name, "a dict from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        from_json = isinstance(key, str) and key.isdecimal() and len(key) < 20  # its keys are always strings
        token = check.whole("A token id in logit_bias", int(key) if from_json else key, 0)
        biases[token] = check.number(f"logit_bias[{token}]", bias, -_LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT)
    return biases


def _parse_stop_tokens(check: Checker, name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, Collection) or isinstance(value, str | Mapping):
        raise check.refuse(name, "a list of token ids", value)
    check.whole("The number of stop_token_ids", len(value), 0, _MOST_STOPS)
    return tuple(check.whole("A token id in stop_token_ids", token, 0) for token in value)


def _parse_continued_field(check: Checker, name: str, value: object) -> bool | str:
    """As in transformers, it may name the field of the message that goes on."""
    if isinstance(value, bool) or (isinstance(value, str) and value in ("content", "reasoning", "reasoning_content")):
        return value
    raise check.refuse(name, "true, false or 'reasoning'", value)


def _parse_schema(check: Checker, name: str, value: object) -> str:
    # Goes by the method, so that pydantic need not be imported.
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        try:
            value = value.model_json_schema()
        except Exception as error:  # a class can write its schema with code of its own
            raise RequestError(f"{name} is a class that has no JSON Schema: {first_line(error)}.") from error
    elif isinstance(value, type) or hasattr(value, "model_json_schema"):
        raise check.refuse(name, "a JSON Schema, or a class that derives from pydantic's BaseModel", value)
    return json_object_text(name, value)


def _parse_choice(check: Checker, name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, Collection) or isinstance(value, str | Mapping) or len(value) == 0:
        raise check.refuse(name, 'a list of one or more strings, such as ["yes", "no"]', value)
    check.whole("The number of choices", len(value), 1, _MOST_CHOICES)
    choices = tuple(check.text("A choice", each) for each in value)
    characters = sum(map(len, choices))
    if characters > _MOST_CHARACTERS:
        raise RequestError(f"{name} has {characters} characters in all, and may have {_MOST_CHARACTERS}.")
    return choices


def _parse_pattern(check: Checker, name: str, value: object) -> str:
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        letters = "".join(letter for flag, letter in _INLINE_FLAGS.items() if value.flags & flag)
        value = f"(?{letters}){value.pattern}" if letters else value.pattern
    pattern = check.text(name, value)
    if not pattern:
        raise RequestError(f"{name} cannot be empty: only an empty answer would match it.")
    if len(pattern) > _LONGEST_PATTERN:
        raise RequestError(f"{name} has {len(pattern)} characters, and may have {_LONGEST_PATTERN}. Shorten it.")
    return pattern


CONTINUED_FIELD = replace(BOOLEAN, parse=_parse_continued_field, annotation="bool | str", in_json=bool | str)
TOP_K = replace(whole(0), parse=_parse_top_k)
SEED = replace(whole(0), parse=_parse_seed)
PENALTY = number(-_LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT)
STOP = ValueType(
    _parse_stop,
    "str | Collection[str]",
    in_flag=list[str],
    in_json=str | list[str],
    bounds=f"Up to {_MOST_STOPS} strings, of up to {_LONGEST_STOP:,} characters each.",
)
LOGIT_BIAS = ValueType(_parse_logit_bias, "Mapping[int, float] | Mapping[str, float]", in_json=dict[str, Any])
LOGPROBS_MODE = choice("raw_logprobs", "processed_logprobs")
STOP_TOKENS = ValueType(
    _parse_stop_tokens,
    "Collection[int]",
    in_flag=list[int],
    in_json=list[int],
    bounds=f"Up to {_MOST_STOPS}.",
)
FACTOR = number(1 / _LARGEST_ADJUSTMENT, _LARGEST_ADJUSTMENT)
SCHEMA = ValueType(_parse_schema, "Mapping[str, Any] | str | type[Any]", in_json=dict[str, Any] | str)
CHOICES = ValueType(
    _parse_choice,
    "Collection[str]",
    in_flag=list[str],
    in_json=list[str],
    bounds=f"Up to {_MOST_CHOICES:,} strings, of {_MOST_CHARACTERS:,} characters in all.",
)
PATTERN = ValueType(
    _parse_pattern,
    "str | Pattern[str]",
    in_json=str,
    bounds=f"Up to {_LONGEST_PATTERN:,} characters.",
)
