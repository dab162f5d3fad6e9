"""The tools that a chat offers, and the calls that its messages hold, both in OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError, suggestion
from lorakit.base.settings import json_object_text

_MOST_TOOLS = 128
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NO_ARGUMENTS = {"additionalProperties": False}

_check = Checker(RequestError)


@dataclass(frozen=True)
class Tool:
    name: str
    schema: str  # of its arguments, as JSON text
    strict: bool  # whether a schema that cannot be enforced is refused


@dataclass(frozen=True)
class ToolSet:
    definitions: list[dict[str, Any]]  # as the template is given them
    callable: list[Tool]  # only one, if tool_choice names it
    choice: Literal["auto", "none", "required"]
    several: bool  # whether one answer may hold more than one call

    @property
    def names(self) -> list[str]:
        return [tool.name for tool in self.callable]


def parse_tool_set(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolSet | None:
    several = parallel_tool_calls is None or _check.flag("parallel_tool_calls", parallel_tool_calls)
    if not isinstance(tools, list | tuple | None):
        raise _check.refuse("tools", "a list", tools)
    if not tools:
        if tool_choice not in (None, "auto", "none"):
            raise RequestError("tool_choice asks for a call, but there are no tools.")
        return None
    _check.whole("The number of tools", len(tools), 1, _MOST_TOOLS)
    definitions = [_parse_definition(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
    by_name = {each["function"]["name"]: _tool(each["function"]) for each in definitions}
    if len(by_name) < len(definitions):
        raise RequestError("Two tools have the same name. Give each its own.")
    match tool_choice:
        case None | "auto":
            return ToolSet(definitions, list(by_name.values()), "auto", several)
        case "none" | "required":
            return ToolSet(definitions, list(by_name.values()), tool_choice, several)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in by_name:
                raise RequestError(
                    f"tool_choice names {name[:200]!r}, which is not in tools.{suggestion(name, by_name)}"
                )
            return ToolSet(definitions, [by_name[name]], "required", several=False)
    expected = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise _check.refuse("tool_choice", expected, tool_choice)


def parse_calls(name: str, calls: object) -> list[dict[str, Any]]:
    """OpenAI has the arguments as JSON text, and templates expect a dict."""
    if not isinstance(calls, list | tuple):
        raise _check.refuse(name, "a list", calls)
    parsed = []
    for index, call in enumerate(calls):
        function = _function(f"{name}[{index}]", call)
        arguments = json_object_text(f"{name}[{index}].function.arguments", function.get("arguments") or {}, None)
        parsed.append({**call, "type": "function", "function": {**function, "arguments": json.loads(arguments)}})
    return parsed


def _function(name: str, holder: Any) -> Mapping[str, Any]:
    is_function = isinstance(holder, Mapping) and holder.get("type") in (None, "function")
    function = holder.get("function") if is_function else None
    if not isinstance(function, Mapping):
        raise _check.refuse(name, 'a dict such as {"type": "function", "function": {"name": ...}}', holder)
    if not _NAME.fullmatch(_check.text(f"{name}.function.name", function.get("name"))):
        raise _check.refuse(f"{name}.function.name", "1 to 128 letters, digits or any of _-.:/", function["name"])
    return function


def _parse_definition(name: str, tool: object) -> dict[str, Any]:
    function = {key: value for key, value in _function(name, tool).items() if value is not None}
    _check.names("tool field", map(str, function), ("name", "description", "parameters", "strict"))
    _check.text(f"{name}.function.description", function.get("description", ""))
    _check.flag(f"{name}.function.strict", function.get("strict", True))
    if "parameters" in function:
        function["parameters"] = json.loads(json_object_text(f"{name}.function.parameters", function["parameters"]))
        if (kind := function["parameters"].get("type", "object")) != "object":
            raise _check.refuse(f"{name}.function.parameters.type", "'object'", kind)
    return {"type": "function", "function": function}


def _tool(function: dict[str, Any]) -> Tool:
    schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
    return Tool(function["name"], json.dumps(schema), function.get("strict", True))
