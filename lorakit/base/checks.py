"""Checks of single values that users pass, with messages that name the setting."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from lorakit.base.errors import LorakitError, suggestion

LARGEST_COUNT = 2**31 - 1  # the kernels count in int32


@dataclass(frozen=True)
class Checker:
    """Each method gives the value back as a plain Python one, or raises `error`."""

    error: type[LorakitError]

    def refuse(self, name: str, expected: str, value: object) -> LorakitError:
        is_huge = isinstance(value, int) and value.bit_length() > 128  # repr() refuses thousands of digits
        given = "so large" if is_huge else reprlib.repr(value)
        return self.error(f"{name} must be {expected}, not {given}.")

    def whole(self, name: str, value: object, least: int, most: int = LARGEST_COUNT) -> int:
        if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise self.refuse(name, "a whole number", value)
        if int(value) < least:
            raise self.refuse(name, f"at least {least}", value)
        if int(value) > most:
            raise self.refuse(name, f"at most {most}", value)
        return int(value)

    def number(self, name: str, value: object, least: float, most: float) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise self.refuse(name, "a number", value)
        if value < least or not value <= most or math.isnan(value):
            raise self.refuse(name, f"from {least:g} to {most:g}", value)
        return float(value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            raise self.refuse(name, "true or false", value)
        return value

    def text(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            raise self.refuse(name, "a string", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"{name} is not valid Unicode: character {error.start} is a lone surrogate. "
                "Was the text cut inside an emoji, or decoded with the wrong encoding?"
            ) from None
        return value

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(name, "one of " + ", ".join(choices), value)
        return value

    def names(self, kind: str, given: Iterable[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                hint = suggestion(name, known) or f" The {kind}s are {', '.join(known)}."
                raise self.error(f"The {kind} {name!r} is not supported.{hint}")


def as_path(given: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Path's own method would raise for a user that does not exist."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
