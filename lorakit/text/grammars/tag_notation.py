"""Arguments that each stand between tags. A string is written as it is, and the rest as literals."""

from dataclasses import dataclass

from lorakit.text.grammars.lark import ANY_TEXT, any_of, literal
from lorakit.text.grammars.notation import Notation, Punctuation, with_python_words
from lorakit.text.grammars.python_notation import PYTHON, PythonNotation
from lorakit.text.grammars.raw_strings import ended_by, raw_string
from lorakit.text.grammars.schema import SchemaError
from lorakit.text.grammars.values import Array, Object, Option, Scalar, Value

_NUMBER = r"/-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?/"


@dataclass(frozen=True)
class Tags:
    before_key: str
    key: str  # its characters, as a class of a regular expression
    after_key: tuple[str, ...]  # white space may come between these
    after_value: tuple[str, ...]  # any one of these
    after_arguments: str


class TagNotation(Notation):
    """Of the arguments as a whole."""

    punctuation = Punctuation("BEFORE_KEY", "AFTER_KEY", "BEFORE_KEY", "LAST_TAG", empty="LAST_TAG")

    def __init__(self, tags: Tags) -> None:
        self._values = _TaggedValues(tags.after_value)
        self.bare_key = tags.key
        self.terminals = f"""
            {PYTHON.terminals}
            BEFORE_KEY: MARGIN? {literal(tags.before_key)}
            AFTER_KEY: {" MARGIN? ".join(map(literal, tags.after_key))}
            AFTER_VALUE: {any_of(tags.after_value)}
            LAST_TAG: MARGIN? {literal(tags.after_arguments)}
        """

    @property
    def inner(self) -> Notation:
        return self._values

    def options(self, value: Value) -> list[Option]:
        """The parser goes by the key alone to tell a value's type, and runs no patterns."""
        shapes = [option for option in value.options if isinstance(option, Object)]
        if len(shapes) > 1 or any(shape.patterns for shape in shapes):
            raise SchemaError(
                "has anyOf, oneOf or patternProperties at its top, which this model's calls cannot keep to."
            )
        return value.options


class _TaggedValues(PythonNotation):
    """Text that can be read as a type that the schema allows will be, so it must be valid as that."""

    def __init__(self, closings: tuple[str, ...]) -> None:
        self._closings = closings

    @property
    def inner(self) -> Notation:
        return PYTHON

    def options(self, value: Value) -> list[Option]:
        if not any(_is_any_string(option) for option in value.options):
            return value.options
        return [option for option in value.options if not _is_any_container(option)]

    def terminal_of(self, scalar: Scalar, value: Value) -> str | None:
        if scalar.type != "string":
            terminal = with_python_words(scalar)
            return terminal and f"({terminal}) AFTER_VALUE"
        body = raw_string(scalar)
        if lookalikes := [text for option in self.options(value) if (text := _lookalike(option))]:
            body += f" & ~({' | '.join(dict.fromkeys(lookalikes))})"
        return ended_by(body, self._closings)

    def ended(self, rule: str) -> str:
        return f"({rule}) AFTER_VALUE"


def _lookalike(option: Option) -> str | None:
    """The strings that would be taken for this option, though they may not fit it.

    Where it is no terminal, the lexer must be able to tell by the first character.
    """
    if isinstance(option, Array):
        return f'"[" {ANY_TEXT}'
    if isinstance(option, Object):
        return f'"{{" {ANY_TEXT}'
    if option.type in ("integer", "number") and option.constraints:
        return f"/[0-9-]/ {ANY_TEXT}"
    if option.type in ("integer", "number") and option.literals is not None:
        return _NUMBER
    if option.type == "boolean" and option.literals is not None:
        return "/[tT]rue|[fF]alse/"
    return None


def _is_any_string(option: Option) -> bool:
    if not isinstance(option, Scalar):
        return False
    return option.type == "string" and option.literals is None and not option.constraints


def _is_any_container(option: Option) -> bool:
    if isinstance(option, Array):
        is_bounded = option.min_items > 0 or option.max_items is not None
        return option.rest.is_anything and not option.prefix and not is_bounded
    if isinstance(option, Object):
        is_bounded = option.min_properties > 0 or option.max_properties is not None
        has_keys = bool(option.listed or option.patterns)
        return option.additional.is_anything and not has_keys and not is_bounded
    return False
