"""The bodies of Anthropic's requests, and the jobs that they mean."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from lorakit.base.checks import LARGEST_COUNT
from lorakit.base.errors import RequestError
from lorakit.base.settings import DefaultLimit
from lorakit.server.protocols.anthropic.content import CACHE_FIELDS, Message, TextBlock
from lorakit.server.protocols.bodies import (
    Items,
    Name,
    NeutralValues,
    StrictModel,
    client_tools_only,
    refused,
    with_settings,
    without_none,
)
from lorakit.server.protocols.chats import ENGINE_SETTINGS, Messages, TemplateFields, thinking_variables
from lorakit.server.protocols.transcript import Transcript, function_tool
from lorakit.server.service.protocol import Job, Json

_SETTINGS = [name for name in ENGINE_SETTINGS if name not in ("max_tokens", "stop")]
# Claude Code opens its system prompt with this, for Anthropic's accounts. It is no instruction, and
# it differs between requests, so no prefix would ever be found in the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

_NeedsState = Annotated[None, refused("This server stores nothing. Send the whole conversation as messages.")]
_Limit = Annotated[int, Field(ge=1, le=LARGEST_COUNT)]


class Tool(StrictModel):
    ignored_fields = CACHE_FIELDS | {"allowed_callers", "defer_loading", "eager_input_streaming"}

    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = Field(default_factory=list)
    strict: bool = False

    def definition(self) -> Json:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its arguments: {examples}".lstrip()
        return function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def for_engine(self) -> Json | str:
        if (self.type == "tool") != (self.name is not None):
            raise RequestError('tool_choice needs a name with "tool", and none with other types.', field="tool_choice")
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(StrictModel):
    ignored_fields = frozenset({"budget_tokens", "display"})  # max_tokens bounds the thought, and all of it is given

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: Name | None = None
    format: OutputFormat | None = None


@with_settings(_SETTINGS)
class CountBody(TemplateFields):
    """A request whose tokens are only counted. Some clients send all that they would send for an answer."""

    ignored_fields = CACHE_FIELDS | {
        "metadata",
        "service_tier",
        "speed",
        "inference_geo",
        "context_management",  # allows a server to shorten a conversation. Here it is read whole, or refused
    }
    neutral_values: ClassVar[NeutralValues] = {"mcp_servers": []}

    container: _NeedsState = None
    thread: _NeedsState = None
    resumption: _NeedsState = None
    mcp_servers: Annotated[None, refused("This server runs no tools itself. Give them as tools.")] = None

    model: Name | None = None
    messages: Messages[Message]
    system: str | Items[TextBlock] = ""
    max_tokens: _Limit | None = None
    stream: bool = False
    temperature: float = 1.0
    stop_sequences: Items[str] | None = None
    cache_salt: Name | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where output_config.format was at first
    tools: Items[Annotated[Tool, client_tools_only("custom")]] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()

    def job(self) -> Job:
        messages = self._messages()
        thinks = self.thinking.type != "disabled" if self.thinking else None
        variables = thinking_variables(thinks, self.output_config.effort)
        settings = self.values_of(_SETTINGS) | {
            # As at Anthropic, an answer ends where the context does. Agents always ask for tens of thousands.
            "max_tokens": DefaultLimit(self.max_tokens) if self.max_tokens else None,
            "stop": self.stop_sequences,
            "json_schema": self._schema(),
            "tools": [tool.definition() for tool in self.tools],
            "tool_choice": self.tool_choice.for_engine(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            **self.template_settings(variables, continues_by_default=_ends_with_prefill(messages)),
        }
        return Job(
            prompts=[messages],
            model=self.model,
            settings=without_none(settings),
            chat=True,
            streaming=self.stream,
        )

    def _messages(self) -> list[Json]:
        if not self.messages:
            raise RequestError("The conversation is empty. Give at least one message.", field="messages")
        transcript = Transcript()
        for text in self._system_texts():
            if text:
                transcript.add_content("system", [text])
        for message in self.messages:
            message.add_to(transcript)
        messages = transcript.messages()
        if messages[-1:] == [{"role": "assistant", "content": ""}]:  # a start of an answer with nothing in it
            messages.pop()
        return messages

    def _system_texts(self) -> list[str]:
        if isinstance(self.system, str):
            return [self.system]
        return [block.text for block in self.system if not _is_billing_header(block.text)]

    def _schema(self) -> Json | None:
        if self.output_format and self.output_config.format:
            raise RequestError("Give output_config.format or output_format, and not both.", field="output_format")
        given = self.output_config.format or self.output_format
        return given.json_schema if given else None


class MessageBody(CountBody):
    max_tokens: _Limit


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.strip()


def _ends_with_prefill(messages: list[Json]) -> bool:
    """A last message of the assistant is the start of its answer."""
    if not messages:
        return False
    last = messages[-1]
    return last["role"] == "assistant" and "tool_calls" not in last
