"""What the bodies of all protocols share. Types are checked here, and most values by the engine."""

from collections.abc import Callable, Iterable, Mapping
from types import UnionType
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from lorakit.base.settings import Sampling
from lorakit.server.limits import MOST_ALTERNATIVES, MOST_COPIES
from lorakit.server.service.protocol import Json

_MOST_FIELDS = 256

_Item = TypeVar("_Item")
_Model = TypeVar("_Model", bound=BaseModel)

# One bad item is enough to name, and an error for each of a long list would take seconds.
Items: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
Name: TypeAlias = Annotated[str, Field(max_length=4096)]
Copies: TypeAlias = Annotated[int, Field(ge=1, le=MOST_COPIES)]
Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
NeutralValues: TypeAlias = Mapping[str, object]
Prompts: TypeAlias = str | Items[int] | Items[str] | Items[Items[int]]  # one or several, as texts or token ids


class StrictModel(BaseModel):
    """Refuses a field that it does not know, unless that is null or can change nothing."""

    model_config = ConfigDict(extra="forbid", strict=True)

    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Clients send these unasked. Each passes at this value, which changes nothing, and is refused at any other.
    neutral_values: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MOST_FIELDS:  # each unknown one would get an error of its own
            raise ValueError(f"An object has {len(fields)} fields, and may have {_MOST_FIELDS}.")
        return {name: value for name, value in fields.items() if not cls._changes_nothing(name, value)}

    @classmethod
    def _changes_nothing(cls, name: str, value: object) -> bool:
        return value is None or name in cls.ignored_fields or value == cls.neutral_values.get(name)

    def values_of(self, names: Iterable[str]) -> Json:
        return {name: getattr(self, name) for name in names}


def with_settings(names: Iterable[str]) -> Callable[[type[_Model]], type[_Model]]:
    """Gives a body a field for each of these settings of the engine, unless it declares that field itself."""

    def extend(model: type[_Model]) -> type[_Model]:
        fields: dict[str, Any] = {}
        for name in names:
            if name not in model.model_fields:
                setting = Sampling.declared()[name]
                annotation = _failing_fast(setting.value_type.in_json | None)
                fields[name] = (annotation, Field(None, description=setting.meaning))
        return create_model(model.__name__, __base__=model, __module__=model.__module__, **fields)

    return extend


def _failing_fast(annotation: Any) -> Any:
    """With `Items` in place of each list."""
    origin = get_origin(annotation)
    if origin is list:
        return Annotated[annotation, Field(fail_fast=True)]
    if origin in (UnionType, Union):
        return Union[tuple(map(_failing_fast, get_args(annotation)))]  # noqa: UP007
    return annotation


def refused(reason: str) -> BeforeValidator:
    """For a field that an API has and this server cannot honour, where the user should be told why."""

    def refuse(value: object) -> None:
        raise ValueError(reason)

    return BeforeValidator(refuse)


def client_tools_only(*types: str) -> BeforeValidator:
    """Refuses the other types of tool, such as a web search, which an API's maker runs or describes itself."""

    def check(tool: Any) -> Any:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if isinstance(kind, str) and kind not in types:
            raise ValueError(f"The type {kind[:100]!r} is not supported. Give only functions that the client runs.")
        return tool

    return BeforeValidator(check)


def as_batch(prompts: Prompts) -> list[Any]:
    match prompts:
        case [str() | list(), *_]:
            return list(prompts)
    return [prompts]  # one text, or the token ids of one


def without_none(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if value is not None}
