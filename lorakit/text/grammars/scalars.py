"""Terminals for the strings and numbers of JSON, in each spelling that is in ordinary use."""

import json
from decimal import Decimal
from typing import Any

from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.number_ranges import NumberRange
from lorakit.text.grammars.schema import upper_limit
from lorakit.text.grammars.values import Scalar

# An unlisted key must not be a listed one in disguise, or its value could be of any type. So no key writes printable
# ASCII as \u0061, and where listed keys have other characters, USUAL_KEY keeps to what `usual_spellings` gives.
TERMINALS = r"""
PLAIN_CHARACTER: /[^"\\\x00-\x1F]/
SHORT_ESCAPE: /\\["\\\/bfnrt]/
ASCII_ESCAPE: /\\u00([2-6][0-9a-fA-F]|7[0-9a-eA-E])/
OTHER_ESCAPE: /\\u(?i:00([0189a-f][0-9a-f]|7f)|(0[1-9a-f]|[1-9a-cef][0-9a-f]|d[0-7])[0-9a-f]{2})/
SURROGATE_PAIR: /\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})/
KEY_CHARACTER: PLAIN_CHARACTER | SHORT_ESCAPE | OTHER_ESCAPE | SURROGATE_PAIR
CHARACTER: PLAIN_CHARACTER | SHORT_ESCAPE | OTHER_ESCAPE | SURROGATE_PAIR | ASCII_ESCAPE
ANY_KEY: "\"" KEY_CHARACTER* "\""
USUAL_ESCAPE: /\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])/
WIDE_ESCAPE: (OTHER_ESCAPE | SURROGATE_PAIR) & /[\\u0-9a-f]*/ & ~/\\u00[01]./
AS_IT_IS: /[^"\\\/\x00-\x1F]/ | USUAL_ESCAPE
IN_ASCII: /[ !#-.0-\[\]-~]/ | USUAL_ESCAPE | WIDE_ESCAPE
USUAL_KEY: "\"" ((AS_IT_IS | "/")* | (AS_IT_IS | "\\/")* | (IN_ASCII | "/")* | (IN_ASCII | "\\/")*) "\""
UNESCAPED_KEY: "\"" PLAIN_CHARACTER* "\""
"""
_UNCONSTRAINED = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}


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
        schema |= NumberRange.of(scalar.constraints).tightened_bounds()
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def scientific_terminal_of(scalar: Scalar) -> str:
    """The numbers with an exponent that `leaf_of` leaves out, or ""."""
    is_range = scalar.type == "number" and scalar.literals is None
    if not is_range or any("multipleOf" in keywords for keywords in scalar.constraints):
        return ""
    return NumberRange.of(scalar.constraints).scientific_terminal()


def usual_spellings(text: str) -> str:
    """Matches the string as programs write it: as it is or all in ASCII, with slashes escaped or not."""
    spellings = [json.dumps(text, ensure_ascii=False), json.dumps(text)]
    spellings += [spelling.replace("/", "\\/") for spelling in spellings]
    return " | ".join(map(literal, dict.fromkeys(spellings)))


def has_one_spelling(character: str) -> bool:
    return " " <= character <= "~" and character not in '"\\/'


def repetitions(constraints: list[dict[str, Any]]) -> str:
    """How many characters a string may have, as in {1,20}."""
    shortest = max((keywords.get("minLength", 0) for keywords in constraints), default=0)
    longest = upper_limit(constraints, "maxLength")
    upper = "" if longest is None else longest
    return f"{{{shortest},{upper}}}"


def _spellings(value: Any, type_name: str) -> str:
    if isinstance(value, str):
        return usual_spellings(value)
    if type_name == "integer":
        return literal(str(int(value)))
    if type_name != "number":
        return literal(json.dumps(value))
    whole, _, fraction = format(Decimal(repr(value)), "f").partition(".")
    fraction = fraction.rstrip("0")
    digits = f'"{whole}.{fraction}" SPARE_ZEROS' if fraction else f'"{whole}" ZERO_FRACTION'
    return f"{digits} | {literal(json.dumps(value))}"


def _string_terminal(constraints: list[dict[str, Any]]) -> str | None:
    if any(keywords.keys() & {"pattern", "format"} for keywords in constraints):
        return None
    return rf'"\"" CHARACTER{repetitions(constraints)} "\""'
