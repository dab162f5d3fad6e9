"""The values that a JSON schema allows, as a graph.

Each `Value` is a choice among scalars, arrays and objects. The graph has cycles where the schema is recursive.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Value:
    """Whatever fits any one of its options."""

    options: list[Option] = field(default_factory=list)
    is_possible: bool = False
    is_anything: bool = False  # whether no schema applies to it


@dataclass(eq=False)
class Scalar:
    type: str
    literals: list[Any] | None  # its only values, if the schema lists them
    constraints: list[dict[str, Any]]  # keywords such as minimum and pattern, from each schema that has any

    def as_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": self.type}
        if self.literals is not None:
            schema["enum"] = self.literals
        if self.constraints:
            schema["allOf"] = [{"type": self.type, **keywords} for keywords in self.constraints]
        return schema


@dataclass(eq=False)
class Array:
    prefix: list[Value]
    rest: Value
    min_items: int
    max_items: int | None


@dataclass(eq=False)
class Object:
    listed: dict[str, Value]  # by key
    required: list[str]
    patterns: dict[str, Value]  # for unlisted keys that match a pattern
    additional: Value  # for all other keys
    min_properties: int
    max_properties: int | None

    @property
    def takes_unlisted(self) -> bool:
        return any(value.is_possible for value in (self.additional, *self.patterns.values()))


Option = Scalar | Array | Object


def values_in(option: Option) -> list[Value]:
    """The values that it may hold."""
    if isinstance(option, Array):
        return [*option.prefix, option.rest]
    if isinstance(option, Object):
        return [*option.listed.values(), *option.patterns.values(), option.additional]
    return []
