"""Terminals for the strings and numbers of JSON, in each spelling that is in ordinary use."""

import json
import math
from collections.abc import Iterable
from decimal import Decimal
from itertools import groupby
from typing import Any

from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.values import Scalar

# A key may not write printable ASCII as \u0061, or it could be a listed key in disguise, with a value of any type.
TERMINALS = r"""
PLAIN_CHARACTER: /[^"\\\x00-\x1F]/
SHORT_ESCAPE: /\\["\\\/bfnrt]/
ASCII_ESCAPE: /\\u00([2-6][0-9a-fA-F]|7[0-9a-eA-E])/
OTHER_ESCAPE: /\\u(?i:00([0189a-f][0-9a-f]|7f)|(0[1-9a-f]|[1-9a-cef][0-9a-f]|d[0-7])[0-9a-f]{2})/
SURROGATE_PAIR: /\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})/
KEY_CHARACTER: PLAIN_CHARACTER | SHORT_ESCAPE | OTHER_ESCAPE | SURROGATE_PAIR
CHARACTER: PLAIN_CHARACTER | SHORT_ESCAPE | OTHER_ESCAPE | SURROGATE_PAIR | ASCII_ESCAPE
ANY_KEY: "\"" KEY_CHARACTER* "\""
UNESCAPED_KEY: "\"" PLAIN_CHARACTER* "\""
"""
_UNCONSTRAINED = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_LONGEST_REPEAT = 2**31 - 2
_EXPONENTS = range(-30, 31)


def terminal_of(scalar: Scalar) -> str | None:
    """The body of a terminal for the scalar, or None if it needs `leaf_of`."""
    if scalar.literals is not None:
        if scalar.constraints:
            return None
        return " | ".join(_spellings(each, scalar.type) for each in scalar.literals)
    if scalar.type == "string":
        return _string_terminal(scalar.constraints)
    return None if scalar.constraints else _UNCONSTRAINED[scalar.type]


def leaf_of(scalar: Scalar) -> str:
    """Leaves patterns, formats and ranges to llguidance's own compiler of JSON schemas."""
    schema = scalar.as_schema()
    if scalar.type == "number":
        _tighten_open_bounds(schema["allOf"])
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def string_spellings(text: str) -> str:
    """Matches the string with each character as it is or escaped, since many programs write only ASCII."""
    parts = ['"\\""']
    for is_plain, run in groupby(text, has_one_spelling):
        if is_plain:
            parts.append(literal("".join(run)))
        else:
            parts += map(_character_spellings, run)
    return " ".join([*parts, '"\\""'])


def has_one_spelling(character: str) -> bool:
    return " " <= character <= "~" and character not in '"\\/'


def _character_spellings(character: str) -> str:
    if character == "/":
        return r"/\\?\//"
    usual = literal(json.dumps(character, ensure_ascii=False)[1:-1])
    if character in '"\\':
        return usual
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escaped = "".join(rf"\\u(?i:{unit})" for unit in units)
    return f"({usual} | /{escaped}/)"


def _spellings(value: Any, type_name: str) -> str:
    if isinstance(value, str):
        return string_spellings(value)
    if type_name == "integer":
        return literal(str(int(value)))
    if type_name != "number":
        return literal(json.dumps(value))
    whole, _, fraction = format(Decimal(repr(value)), "f").partition(".")
    fraction = fraction.rstrip("0")
    zeros = rf"\.{fraction}0{{0,8}}" if fraction else r"(\.0{1,8})?"
    return f"/{whole}{zeros}/ | {literal(json.dumps(value))}"


def _string_terminal(constraints: list[dict[str, Any]]) -> str | None:
    if any(keywords.keys() & {"pattern", "format"} for keywords in constraints):
        return None
    shortest = max((keywords.get("minLength", 0) for keywords in constraints), default=0)
    longest = min((keywords.get("maxLength", math.inf) for keywords in constraints), default=math.inf)
    upper = "" if longest > _LONGEST_REPEAT else longest
    return rf'"\"" CHARACTER{{{shortest},{upper}}} "\""'


def _tighten_open_bounds(constraints: list[dict[str, Any]]) -> None:
    """llguidance 1.9 lets 0 into (0, 0.5]: a whole open bound leaks if the other is less than 1 away. Move it in."""
    lowest, highest = _range_of(constraints)
    if highest - lowest >= 1:
        return
    for keywords in constraints:
        for keyword, closed, inwards in (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)):
            bound = keywords.get(closed) if keywords.get(keyword) is True else keywords.get(keyword)
            if type(bound) in (int, float) and bound == int(bound):
                keywords[keyword] = bound + inwards * max(1e-9, math.ulp(bound))


def _range_of(constraints: list[dict[str, Any]]) -> tuple[float, float]:
    lowest = max(_numbers(constraints, "minimum", "exclusiveMinimum"), default=-math.inf)
    highest = min(_numbers(constraints, "maximum", "exclusiveMaximum"), default=math.inf)
    return lowest, highest


def _numbers(constraints: list[dict[str, Any]], *names: str) -> Iterable[float]:
    given = (keywords.get(name) for keywords in constraints for name in names)
    return [each for each in given if isinstance(each, int | float) and not isinstance(each, bool)]


def scientific_terminal(scalar: Scalar) -> str | None:
    """Numbers such as 1e-05 within a range. llguidance leaves them out, and would cut that one to 1."""
    if scalar.type != "number" or scalar.literals is not None:
        return None
    if any("multipleOf" in keywords for keywords in scalar.constraints):
        return None
    lowest, highest = _range_of(scalar.constraints)
    open_bounds = set(_numbers(scalar.constraints, "exclusiveMinimum", "exclusiveMaximum"))
    for keywords in scalar.constraints:
        for flag, closed in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if keywords.get(flag) is True:
                open_bounds.add(keywords.get(closed, math.inf))

    def fits(text: str) -> bool:
        return lowest <= float(text) <= highest and float(text) not in open_bounds

    exponents_by_mantissa: dict[str, list[str]] = {}
    for sign in ("", "-"):
        for exponent in _EXPONENTS:
            written = f"-0?{-exponent}" if exponent < 0 else rf"\+?0?{exponent}"
            if fits(f"{sign}1e{exponent}") and fits(f"{sign}10e{exponent}"):
                exponents_by_mantissa.setdefault(rf"{sign}[1-9](\.[0-9]+)?", []).append(written)
            elif _meets(sign, exponent, lowest, highest):
                for digit in range(1, 10):
                    if fits(f"{sign}{digit}e{exponent}"):
                        fraction = "[0-9]+" if fits(f"{sign}{digit + 1}e{exponent}") else "0+"
                        exponents_by_mantissa.setdefault(rf"{sign}{digit}(\.{fraction})?", []).append(written)
    forms = [f"/{mantissa}[eE]({'|'.join(exponents)})/" for mantissa, exponents in exponents_by_mantissa.items()]
    return " | ".join(forms) or None


def _meets(sign: str, exponent: int, lowest: float, highest: float) -> bool:
    """Whether any number with this sign and exponent lies in the range."""
    ends = (float(f"{sign}1e{exponent}"), float(f"{sign}10e{exponent}"))
    return min(ends) <= highest and lowest <= max(ends)
