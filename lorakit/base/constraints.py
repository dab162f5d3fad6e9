"""The values of the settings that hold an answer to a form: a schema, some choices or a pattern."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.declaration import ValueType
from lorakit.base.errors import RequestError, first_line
from lorakit.base.json_text import json_object_text

# These bound the time that compiling takes.
_MOST_CHOICES = 10_000
_MOST_CHARACTERS = 100_000
_LONGEST_PATTERN = 10_000

_INLINE_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s", re.MULTILINE: "m", re.VERBOSE: "x", re.ASCII: "a"}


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
