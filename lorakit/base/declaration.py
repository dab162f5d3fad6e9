"""How a setting is declared, once, as a field of a dataclass.

The checks, the flags, the fields of request bodies, the signatures that a notebook shows and the reference all
come from these declarations.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar

from lorakit.base.checks import Checker
from lorakit.base.errors import LorakitError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class ValueType:
    """What a setting takes."""

    parse: Callable[[Checker, str, Any], object]  # from the setting's name and the value given, to the value in use
    annotation: str  # of what a program may pass
    in_flag: Any = str  # the type that a command line gives
    in_json: Any = Any  # the type that a request body gives
    bounds: str = ""  # in words, such as "From 0 to 1."


@dataclass(frozen=True)
class Setting:
    value_type: ValueType
    meaning: str
    default: str  # in words, or empty if leaving the setting out does nothing
    page: str  # of the docs, where there is more to read

    @property
    def help(self) -> str:
        default = f"Default: {self.default}." if self.default else ""
        return " ".join(filter(None, [self.meaning, self.value_type.bounds, default]))


def setting(
    default: _Value, value_type: ValueType, meaning: str, *, shown: str = "", page: str = "", secret: bool = False
) -> _Value:
    """A field of a `Settings`. `shown` puts the default in words, where its value would not explain it."""
    declared = Setting(value_type, meaning, shown or _in_words(default), page)
    metadata = {"setting": declared}
    if isinstance(default, dict):  # each instance needs its own
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, repr=not secret, metadata=metadata)


def _in_words(default: object) -> str:
    match default:
        case bool():
            return "on" if default else "off"
        case int() | float():
            return f"{default:g}"
        case str():
            return default
    return ""


@dataclass(frozen=True)
class Settings:
    """A group of checked settings."""

    error: ClassVar[type[LorakitError]]
    noun: ClassVar[str]  # what messages call one of them

    @classmethod
    @functools.cache
    def declared(cls) -> Mapping[str, Setting]:
        return {each.name: each.metadata["setting"] for each in fields(cls)}

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check what a user gave. A value of None keeps the default."""
        check = Checker(cls.error)
        declared = cls.declared()
        check.names(cls.noun, given, declared)
        values = {}
        for name, value in given.items():
            if value is None:
                continue
            try:
                values[name] = declared[name].value_type.parse(check, name, value)
            except LorakitError as error:
                error.field = name
                raise
        return cls(**values)

    @classmethod
    def pick(cls, given: Mapping[str, Any]) -> Self:
        """Parse this group's part of settings that belong to several groups."""
        declared = cls.declared()
        return cls.parse({name: value for name, value in given.items() if name in declared})
