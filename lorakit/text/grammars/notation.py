"""How values are spelt. JSON is the usual way, and some models write a call's arguments in another.

`json_rules.py` works out which values may come, and asks a `Notation` for their terminals.
"""

import re
from dataclasses import dataclass

from lorakit.text.grammars import scalars
from lorakit.text.grammars.key_patterns import key_matching
from lorakit.text.grammars.lark import EMPTY_OBJECT, literal
from lorakit.text.grammars.schema import SchemaError
from lorakit.text.grammars.values import Object, Option, Scalar, Value

_PYTHON_WORDS = {'"null"': '"None"', '"true"': '"True"', '"false"': '"False"'}


@dataclass(frozen=True)
class Punctuation:
    """The terminals of an object."""

    opening: str = "OPEN_OBJECT"
    colon: str = "COLON"
    comma: str = "COMMA"
    closing: str = "CLOSE_OBJECT"
    empty: str = EMPTY_OBJECT  # the whole of an object that has no members


class Notation:
    """JSON. The others override what they spell differently."""

    punctuation = Punctuation()
    terminals = ""  # the definitions of those that its rules name

    # The characters of a key that is written without quotes, as a class of a regular expression.
    bare_key: str | None = None

    @property
    def is_json(self) -> bool:
        return type(self) is Notation

    @property
    def inner(self) -> "Notation":
        """The notation of what its objects and arrays hold."""
        return self

    def options(self, value: Value) -> list[Option]:
        """Those that need rules."""
        return value.options

    def terminal_of(self, scalar: Scalar, value: Value) -> str | None:
        """The body of a terminal for this option of `value`, or None for a leaf of JSON."""
        return scalars.terminal_of(scalar)

    def ended(self, rule: str) -> str:
        """A value that is no terminal, with whatever must follow it."""
        return rule

    def listed_key(self, key: str) -> str:
        if self.bare_key is None:
            return scalars.usual_spellings(key)
        if key != key.strip() or not re.fullmatch(f"{self.bare_key}+", key):
            raise SchemaError(f"has the key {key[:200]!r}, which this model's calls cannot hold.")
        return literal(key)

    def any_key(self, shape: Object) -> str:
        if self.bare_key is not None:
            return rf"/{self.bare_key}+/ & /\S(?s:.*)/"
        if shape.patterns:  # a pattern is matched against a key as it is written
            return "UNESCAPED_KEY"
        if all(map(scalars.has_one_spelling, "".join(shape.listed))):
            return "ANY_KEY"
        return "USUAL_KEY"

    def key_matching(self, pattern: str) -> str:
        if self.bare_key is not None:
            return key_matching(pattern)
        return rf'"\"" {key_matching(pattern)} "\""'


JSON = Notation()


def with_python_words(scalar: Scalar) -> str | None:
    """For all but strings. Templates write True and None where they leave out `tojson`."""
    terminal = scalars.terminal_of(scalar)
    if terminal is None:
        return None
    words = [word for usual, word in _PYTHON_WORDS.items() if usual in terminal]
    return " | ".join([terminal, *words])
