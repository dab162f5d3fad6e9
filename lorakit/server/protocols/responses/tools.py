"""The tools of a response: functions, alone or in namespaces. A model knows no namespaces, so names are joined."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from lorakit.server.protocols.bodies import Items, Name, StrictModel, client_tools_only
from lorakit.server.protocols.transcript import function_tool
from lorakit.server.service.protocol import Json


def qualified_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Function(StrictModel):
    ignored_fields = frozenset({"allowed_callers", "defer_loading", "output_schema"})

    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Namespace(StrictModel):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[Items[Annotated[Function, client_tools_only("function")]], Field(min_length=1)]


Tool = Annotated[Function | Namespace, Field(discriminator="type"), client_tools_only("function", "namespace")]


class NamedChoice(StrictModel):
    type: Literal["function"]
    name: Name
    namespace: Name | None = None

    def for_engine(self) -> Json:
        return {"type": "function", "function": {"name": qualified_name(self.namespace, self.name)}}


@dataclass(frozen=True)
class OfferedFunction:
    function: Function
    namespace: Namespace | None = None

    @property
    def name(self) -> str:
        """As the model sees it."""
        return qualified_name(self.namespace.name if self.namespace else None, self.function.name)

    def definition(self) -> Json:
        function = self.function
        description = function.description
        if self.namespace and self.namespace.description and function is self.namespace.tools[0]:  # once is enough
            description = f"{self.namespace.description}\n{description or ''}".rstrip()
        return function_tool(self.name, description, function.parameters, function.strict)

    def as_called(self) -> Json:
        """The fields by which a client knows it in a call."""
        if self.namespace:
            return {"name": self.function.name, "namespace": self.namespace.name}
        return {"name": self.function.name}


def functions_in(tools: list[Function | Namespace]) -> Iterator[OfferedFunction]:
    for tool in tools:
        if isinstance(tool, Function):
            yield OfferedFunction(tool)
        else:
            yield from (OfferedFunction(function, tool) for function in tool.tools)
