"""The tools that a chat offers, and the calls that its messages hold, both in OpenAI's shape."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError, first_line, suggestion
from lorakit.base.json_text import json_object_text

_MOST_TOOLS = 128
NAME_CHARACTERS = "[A-Za-z0-9_.:/-]"
_NAME = re.compile(f"{NAME_CHARACTERS}{{1,128}}")
# transformers' get_json_schema writes "return", which only the template reads.
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "return")
_NO_ARGUMENTS = {"additionalProperties": False}

_check = Checker(RequestError)


@dataclass(frozen=True)
class Tool:
    name: str
    schema: str  # of its arguments, as JSON text
    strict: bool  # whether its arguments must always fit that schema


@dataclass(frozen=True)
class ToolSet:
    definitions: list[dict[str, Any]]  # as the user gave them, for the template
    tools: list[Tool]  # those that may be called: only one, if tool_choice names it
    choice: Literal["auto", "none", "required"]
    parallel_calls: bool  # whether one answer may hold more than one call

    @property
    def names(self) -> list[str]:
        return [tool.name for tool in self.tools]


def parse_tool_set(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolSet | None:
    parallel = parallel_tool_calls is None or _check.flag("parallel_tool_calls", parallel_tool_calls)
    if not isinstance(tools, list | tuple | None):
        raise _check.refuse("tools", "a list", tools)
    if not tools:
        if tool_choice not in (None, "auto", "none"):
            raise RequestError("tool_choice asks for a call, but there are no tools.")
        return None
    _check.whole("The number of tools", len(tools), 1, _MOST_TOOLS)

    definitions = [_parse_definition(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
    offered = [_tool(definition["function"]) for definition in definitions]
    by_name = {tool.name: tool for tool in offered}
    if len(by_name) < len(offered):
        raise RequestError("Two tools have the same name. Give each its own.")

    if callable(tool_choice):
        tool_choice = {"type": "function", "function": {"name": getattr(tool_choice, "__name__", None)}}
    match tool_choice:
        case None | "auto":
            return ToolSet(definitions, offered, "auto", parallel)
        case "none" | "required":
            return ToolSet(definitions, offered, tool_choice, parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in by_name:
                hint = suggestion(name, by_name)
                raise RequestError(f"tool_choice names {name[:200]!r}, which is not in tools.{hint}")
            return ToolSet(definitions, [by_name[name]], "required", parallel_calls=False)
    expected = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise _check.refuse("tool_choice", expected, tool_choice)


def parse_calls(name: str, calls: object) -> list[dict[str, Any]]:
    """OpenAI has the arguments as JSON text, and templates expect a dict."""
    if not isinstance(calls, list | tuple):
        raise _check.refuse(name, "a list", calls)
    parsed = []
    for index, call in enumerate(calls):
        place = f"{name}[{index}]"
        function = dict(_function_of(place, call))
        arguments = function.get("arguments") or {}
        function["arguments"] = json.loads(json_object_text(f"{place}.function.arguments", arguments, None))
        parsed.append({**call, "type": "function", "function": function})
    return parsed


def _function_of(place: str, tool_or_call: Any) -> Mapping[str, Any]:
    is_function = isinstance(tool_or_call, Mapping) and tool_or_call.get("type") in (None, "function")
    function = tool_or_call.get("function") if is_function else None
    if not isinstance(function, Mapping):
        raise _check.refuse(place, 'a dict such as {"type": "function", "function": {"name": ...}}', tool_or_call)
    name = _check.text(f"{place}.function.name", function.get("name"))
    if not _NAME.fullmatch(name):
        raise _check.refuse(f"{place}.function.name", "1 to 128 letters, digits or any of _-.:/", name)
    return function


def _parse_definition(place: str, tool: Any) -> dict[str, Any]:
    """A checked copy, with its keys in the user's order, since a template writes them into the prompt."""
    if callable(tool):
        tool = _describe(place, tool)
    function = _function_of(place, tool)
    given = {field: value for field, value in function.items() if value is not None}
    _check.names("tool field", map(str, given), _FUNCTION_FIELDS)
    _check.text(f"{place}.function.description", given.get("description", ""))
    _check.flag(f"{place}.function.strict", given.get("strict", False))

    # The parameters have limits of their own, and may come as text.
    rest = {field: None if field == "parameters" else value for field, value in function.items()}
    definition: dict[str, Any] = json.loads(json_object_text(place, {**tool, "function": rest}, None))
    if "parameters" in given:
        parameters = json.loads(json_object_text(f"{place}.function.parameters", given["parameters"]))
        if parameters.get("type", "object") != "object":
            raise _check.refuse(f"{place}.function.parameters.type", "'object'", parameters["type"])
        definition["function"]["parameters"] = parameters
    return definition


def _describe(place: str, function: Callable[..., object]) -> dict[str, Any]:
    """As `apply_chat_template` does it, so the prompt is the one that an adapter was trained on."""
    from transformers.utils.chat_template_utils import get_json_schema

    if not inspect.isfunction(function) and not inspect.ismethod(function):
        raise _check.refuse(place, "a dict, a function or a method", function)
    try:
        return get_json_schema(function)
    except Exception as error:  # type hints are evaluated, and may raise anything
        raise RequestError(
            f"{place}, the function {function.__name__}, cannot be described: {first_line(error)}. It needs "
            "a type hint for each argument, and a docstring that lists them all under 'Args:'."
        ) from error


def _tool(function: dict[str, Any]) -> Tool:
    schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
    schema.pop("nullable", None)  # the arguments are always an object
    return Tool(function["name"], json.dumps(schema), strict=bool(function.get("strict")))
