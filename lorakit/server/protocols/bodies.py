"""What the bodies of all protocols share. Types are checked here, and most values by the engine."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorakit.server.http.limits import MOST_ALTERNATIVES, MOST_COPIES

_MOST_FIELDS = 256

_Item = TypeVar("_Item")

# One bad item is enough to name, and an error for each of a long list would take seconds.
Items: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
Name: TypeAlias = Annotated[str, Field(max_length=4096)]
NeutralValues: TypeAlias = Mapping[str, tuple[object, ...]]
Copies: TypeAlias = Annotated[int, Field(ge=1, le=MOST_COPIES)]
Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]


class Strict(BaseModel):
    """Refuses a field that it does not know, unless that is null or can change nothing."""

    model_config = ConfigDict(extra="forbid", strict=True)

    without_effect: ClassVar[frozenset[str]] = frozenset()
    # Clients send these unasked. They pass at the value that changes nothing, and are refused at any other.
    neutral_values: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MOST_FIELDS:  # each unknown one would get an error of its own
            raise ValueError(f"An object has {len(fields)} fields, and may have {_MOST_FIELDS}.")
        return {
            name: value
            for name, value in fields.items()
            if not (value is None or name in cls.without_effect or value in cls.neutral_values.get(name, ()))
        }
