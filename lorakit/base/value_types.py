"""The types of value that many settings take."""

import json
import os
import re
from decimal import Decimal
from typing import Any

from lorakit.base.checks import LARGEST_COUNT, Checker
from lorakit.base.declaration import ValueType
from lorakit.base.json_text import json_object_text

_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?)"
_SIZE = re.compile(_NUMBER + r" *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_SIZE_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_TOKEN_COUNT = re.compile(_NUMBER + r"([kKmM]?)")
# As in vLLM, whose commands people bring.
_TOKEN_UNITS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_LONGEST_VARIABLES = 2**20  # in characters, which leaves room for documents

BOOLEAN = ValueType(Checker.flag, "bool", in_flag=bool, in_json=bool)
TEXT = ValueType(Checker.text, "str", in_json=str)


def whole(least: int, most: int = LARGEST_COUNT) -> ValueType:
    def parse(check: Checker, name: str, value: object) -> int:
        return check.whole(name, value, least, most)

    bounds = "" if most == LARGEST_COUNT else f"From {least} to {most}."
    return ValueType(parse, "int", in_flag=int, in_json=int, bounds=bounds)


def number(least: float, most: float) -> ValueType:
    def parse(check: Checker, name: str, value: object) -> float:
        return check.number(name, value, least, most)

    return ValueType(parse, "float", in_flag=float, in_json=float, bounds=f"From {least:g} to {most:g}.")


def choice(*choices: str) -> ValueType:
    def parse(check: Checker, name: str, value: object) -> str:
        return check.choice(name, value, choices)

    return ValueType(parse, "str", in_json=str)


def path_like(expected: str) -> ValueType:
    def parse(check: Checker, name: str, value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            raise check.refuse(name, expected, value)
        return value

    return ValueType(parse, "str | PathLike[str]")


def checked_later(annotation: str) -> ValueType:
    """For a value that only the code that uses it can judge."""
    return ValueType(lambda check, name, value: value, annotation)


def _parse_size(check: Checker, name: str, value: Any) -> int:
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip())
        if not match:
            raise check.refuse(name, 'a number of bytes, or a size such as "512MiB" or "2GB"', value)
        amount, prefix, is_binary = match.groups(default="")
        step = 1024 if is_binary else 1000
        value = int(Decimal(amount) * step ** _SIZE_POWERS[prefix.lower()])
    return check.whole(name, value, 1, 2**63)


def _parse_token_count(check: Checker, name: str, value: Any) -> int:
    if isinstance(value, str):
        match = _TOKEN_COUNT.fullmatch(value.strip())
        if not match:
            raise check.refuse(name, 'a whole number above 0, such as 4096, "32k" (32,000) or "32K" (32,768)', value)
        amount, unit = match.groups()
        value = float(Decimal(amount) * _TOKEN_UNITS[unit])
    return check.whole(name, value, 1)


def _parse_variables(check: Checker, name: str, value: object) -> dict[str, Any]:
    """A copy that is plain JSON, so a template can reach no object through it."""
    variables: dict[str, Any] = json.loads(json_object_text(name, value, _LONGEST_VARIABLES, check.error))
    for variable in variables:
        if not variable.isidentifier():
            raise check.refuse(f"A key of {name}", "a variable's name, such as enable_thinking", variable)
    return variables


TEMPLATE_VARIABLES = ValueType(_parse_variables, "Mapping[str, Any]", in_json=dict[str, Any])
SIZE = ValueType(_parse_size, "int | str", bounds="Bytes, or a size such as 512MiB or 2GB.")
TOKEN_COUNT = ValueType(_parse_token_count, "int | str", bounds="32k means 32,000, and 32K means 32,768.")
