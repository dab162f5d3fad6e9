"""Terminals for strings that are written as they are, with no quotes and no escapes."""

from typing import Any

from lorakit.text.grammars.key_patterns import key_matching
from lorakit.text.grammars.lark import ANY_TEXT, any_of
from lorakit.text.grammars.scalars import repetitions
from lorakit.text.grammars.schema import SchemaError
from lorakit.text.grammars.values import Scalar

# llguidance has patterns for the formats, but only between JSON's quotes. These allow the usual
# spellings of each, and nothing invalid.
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = "[a-zA-Z0-9!#$%&'*+=?^_`{|}~-]+"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = rf"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}


def raw_string(scalar: Scalar) -> str:
    """Matches the strings that `scalar` allows."""
    conditions = []
    if scalar.literals is not None:
        conditions.append(any_of(scalar.literals))
    for keywords in scalar.constraints:
        conditions += _conditions(keywords)
    if scalar.constraints:
        conditions.append(f"/(?s:.){repetitions(scalar.constraints)}/")
    if not conditions:
        return ANY_TEXT
    return "(" + " & ".join(f"({condition})" for condition in conditions) + ")"


def ended_by(body: str, closings: tuple[str, ...]) -> str:
    """`body` and then a closing, which is the first in it.

    It is one terminal, since the lexer could not give back the start of a closing.
    """
    closing = any_of(closings)
    return f"((({body}) {closing}) & ~({ANY_TEXT} {closing} /(?s:.+)/))"


def _conditions(keywords: dict[str, Any]) -> list[str]:
    conditions = []
    if "pattern" in keywords:
        try:
            conditions.append(key_matching(keywords["pattern"]))
        except ValueError as error:
            raise SchemaError(f"cannot be enforced in this model's calls: {error}.") from None
    if "format" in keywords:
        name = keywords["format"]
        if name not in _FORMATS:
            raise SchemaError(f"has the format {name!r}, which this model's calls cannot keep to.")
        conditions.append(f"/{_FORMATS[name]}/")
    return conditions
