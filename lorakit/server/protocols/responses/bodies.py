"""The body of a request for a response, and the job that it means."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from lorakit.base.errors import RequestError
from lorakit.server.http.json_limits import check_embedded
from lorakit.server.protocols.bodies import (
    Items,
    Name,
    NeutralValues,
    StrictModel,
    refused,
    with_settings,
    without_none,
)
from lorakit.server.protocols.chats import ENGINE_SETTINGS, Messages, TemplateFields, effort_variables
from lorakit.server.protocols.openai.bodies import ACCOUNT_FIELDS
from lorakit.server.protocols.responses.items import NOTHING_IS_STORED, CallItem, Item
from lorakit.server.protocols.responses.tools import NamedChoice, Tool, functions_in
from lorakit.server.protocols.transcript import Transcript
from lorakit.server.service.protocol import Job, Json

_SETTINGS = [name for name in ENGINE_SETTINGS if name != "max_tokens"]
_NO_LOGPROBS = "Log-probabilities are not given here. Ask /v1/chat/completions for them."

_NeedsState = Annotated[None, refused(NOTHING_IS_STORED)]


class TextFormat(StrictModel):
    ignored_fields = frozenset({"description", "strict"})  # it is always enforced

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    json_schema: Json | None = Field(None, alias="schema")

    def to_schema(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = 'text.format needs a schema with "json_schema", and none with the other types.'
            raise RequestError(message, field="text.format")
        return {"type": "object"} if self.type == "json_object" else self.json_schema


class Text(StrictModel):
    ignored_fields = frozenset({"verbosity"})

    format: TextFormat = TextFormat.model_validate({})


class Reasoning(StrictModel):
    ignored_fields = frozenset({"summary", "generate_summary", "context"})  # the whole thought is given
    neutral_values: ClassVar[NeutralValues] = {"mode": "standard"}

    effort: Name | None = None


@with_settings(_SETTINGS)
class ResponseBody(TemplateFields):
    ignored_fields = ACCOUNT_FIELDS | {
        "client_metadata",
        "stream_options",
        "max_tool_calls",  # of the tools that OpenAI runs itself
        # These allow a server to shorten a conversation. Here it is read whole, or refused.
        "truncation",
        "context_management",
    }
    neutral_values: ClassVar[NeutralValues] = {"store": False, "background": False, "top_logprobs": 0}

    previous_response_id: _NeedsState = None
    conversation: _NeedsState = None
    prompt: _NeedsState = None
    store: Annotated[None, refused("This server stores nothing. Leave it out, or set it to false.")] = None
    background: Annotated[None, refused("This server stores nothing to fetch later. Use stream.")] = None
    top_logprobs: Annotated[None, refused(_NO_LOGPROBS)] = None

    model: Name | None = None
    input: str | Messages[Item]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float = 1.0
    cache_salt: Name | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    include: Items[Name] = Field(default_factory=list)
    metadata: Annotated[dict[Name, Name], Field(max_length=64, fail_fast=True)] = Field(default_factory=dict)

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, wanted: list[str]) -> list[str]:
        """The rest is about items that are never made here, or is a sealed copy of the thought."""
        if "message.output_text.logprobs" in wanted:
            raise ValueError(_NO_LOGPROBS)
        return wanted

    def job(self) -> Job:
        settings = self.values_of(_SETTINGS) | {
            "max_tokens": self.max_output_tokens,
            "json_schema": self.text.format.to_schema(),
            **self._tool_settings(),
            **self.template_settings(effort_variables(self.reasoning.effort)),
        }
        return Job(
            prompts=[self._messages()],
            model=self.model,
            settings=without_none(settings),
            chat=True,
            streaming=self.stream,
        )

    def echo(self) -> Json:
        """What a response repeats of its request."""
        as_given = self.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
        return as_given | {
            **self.values_of(["instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls"]),
            "metadata": self.metadata,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "previous_response_id": None,
            "store": False,
            "background": False,
            "truncation": "disabled",
        }

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.add_content("system", [self.instructions])
        if isinstance(self.input, str):
            transcript.add_content("user", [self.input])
        else:
            check_embedded(item.arguments for item in self.input if isinstance(item, CallItem))
            for item in self.input:
                item.add_to(transcript)
        return transcript.messages()

    def _tool_settings(self) -> Json:
        choice = self.tool_choice
        return {
            "tools": [function.definition() for function in functions_in(self.tools)],
            "tool_choice": choice if isinstance(choice, str) else choice.for_engine(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
