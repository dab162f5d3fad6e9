"""A chat template that is handed tools and calls in the form that it reads."""

from dataclasses import dataclass, replace
from typing import Any

from lorakit.text.messages import Message
from lorakit.text.parsers.detection import find_tool_use
from lorakit.text.parsers.history import with_calls_as_text, with_one_call_each, with_short_ids
from lorakit.text.templates import ChatTemplate, Tools

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolTemplate(ChatTemplate):
    """Fits them as it renders, so that markers are masked in the caller's text and not in markup."""

    def _render(self, messages: list[Message], tools: Tools) -> str:
        tool_use = find_tool_use(self)
        syntax = tool_use.syntax
        variables = self.variables
        if tools and tool_use.needs_whole_tools:
            tools = [_whole(tool) for tool in tools]
        if syntax is not None:
            if syntax.has_short_ids:
                messages = with_short_ids(messages)
            if syntax.has_one_call_per_message:
                messages = with_one_call_each(messages)
            if not tool_use.writes_calls:
                messages = with_calls_as_text(messages, syntax)
            if tools and not tool_use.reads_tools:
                messages = syntax.show_tools(messages, tools)
                variables = {**variables, **syntax.tool_variables(tools)}
        return ChatTemplate._render(replace(self, variables=variables), messages, tools)


def fit_for_tools(template: ChatTemplate, messages: list[Message], tools: Tools) -> ChatTemplate:
    """The template itself, if the chat has nothing to do with tools."""
    if tools or any("tool_calls" in message for message in messages):
        return ToolTemplate(**vars(template))
    return template


def _whole(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or _NO_PARAMETERS
    return tool | {"function": function}
