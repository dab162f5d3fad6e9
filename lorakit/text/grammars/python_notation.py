"""Python's literals, with JSON's among them, since templates mix the two in one value."""

from lorakit.text.grammars import scalars
from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.notation import Notation, with_python_words
from lorakit.text.grammars.raw_strings import raw_string
from lorakit.text.grammars.values import Object, Scalar, Value

_TERMINALS = r"""
PYTHON_ESCAPE: /\\(['"\\\/abfnrtv]|x[0-9a-fA-F]{2})/ | ASCII_ESCAPE | OTHER_ESCAPE | SURROGATE_PAIR
IN_SINGLE_QUOTES: /[^'\\]/ | PYTHON_ESCAPE
IN_DOUBLE_QUOTES: /[^"\\]/ | PYTHON_ESCAPE
PYTHON_STRING: /'([^'\\]|\\(?s:.))*'/ | /"([^"\\]|\\(?s:.))*"/
"""


class PythonNotation(Notation):
    terminals = _TERMINALS

    def terminal_of(self, scalar: Scalar, value: Value) -> str | None:
        if scalar.type != "string":
            return with_python_words(scalar)
        has_pattern = any(keywords.keys() & {"pattern", "format"} for keywords in scalar.constraints)
        if scalar.literals is not None and not scalar.constraints:
            return " | ".join(map(_spellings, scalar.literals))
        if scalar.literals is not None or has_pattern:
            return _in_quotes(raw_string(scalar))
        if scalar.constraints:
            length = scalars.repetitions(scalar.constraints)
            return rf""" "'" IN_SINGLE_QUOTES{length} "'" | "\"" IN_DOUBLE_QUOTES{length} "\"" """
        return "PYTHON_STRING"

    def listed_key(self, key: str) -> str:
        return _spellings(key)

    def any_key(self, shape: Object) -> str:
        if shape.patterns or shape.listed:  # with escapes, it could be one of those in disguise
            return f"({_in_quotes('/(?s:.*)/')})"
        return "PYTHON_STRING"

    def key_matching(self, pattern: str) -> str:
        return _in_quotes(raw_string(Scalar("string", None, [{"pattern": pattern}])))


PYTHON = PythonNotation()


def _spellings(text: str) -> str:
    return f"{scalars.usual_spellings(text)} | {literal(repr(text))}"


def _in_quotes(body: str) -> str:
    """With no escapes, so that the text is the string."""
    return rf""" "'" ({body} & /[^'\\]*/) "'" | "\"" ({body} & /[^"\\]*/) "\"" """
