"""The bodies of OpenAI's requests, and the jobs that they mean."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from lorakit.base.errors import RequestError
from lorakit.base.settings import DefaultLimit, Sampling
from lorakit.server.http.json_limits import check_embedded
from lorakit.server.protocols.bodies import (
    Alternatives,
    Copies,
    Items,
    Name,
    NeutralValues,
    StrictModel,
    with_settings,
    without_none,
)
from lorakit.server.protocols.openai.messages import Message
from lorakit.server.service.protocol import Job, Json
from lorakit.text.messages import check_message_count

# Every other setting of the engine is a field of the same name.
_ASKED_FOR_OTHERWISE = ("logprobs", "top_logprobs", "prompt_logprobs", "json_schema")
_SETTINGS = [name for name in Sampling.declared() if name not in _ASKED_FOR_OTHERWISE]
_DEFAULT_COMPLETION_TOKENS = DefaultLimit(16)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(StrictModel):
    ignored_fields = frozenset({"name", "description", "strict"})  # it is always enforced

    json_schema: Json = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: Json | None = Field(None, alias="schema")  # where LoRAX has it

    def to_schema(self) -> Json | None:
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if self.type == "json_object" and schema is None:
            return {"type": "object"}
        needs_schema = self.type != "text"
        if needs_schema != (schema is not None):
            message = 'response_format needs a schema with "json_schema", and none with "text".'
            raise RequestError(message, field="response_format")
        return schema


class StructuredOutputs(StrictModel):
    json_schema: Json | str = Field(alias="json")


@with_settings(_SETTINGS)
class Body(StrictModel):
    """What completions and chats have in common."""

    ignored_fields = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
    )
    neutral_values: ClassVar[NeutralValues] = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        # vLLM's
        "min_tokens": 0,
        "stop_token_ids": [],
        "use_beam_search": False,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
        "add_generation_prompt": True,
        "continue_final_message": False,
        "chat_template_kwargs": {},
    }

    model: Name | None = None
    n: Copies = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Settings whose type or default differs from the engine's
    max_tokens: int | float | None = None
    temperature: float = 1.0
    cache_salt: Name | None = None
    # Four ways to give a schema. The last two are vLLM's
    response_format: ResponseFormat | None = None
    json_schema: Json | str | None = None
    guided_json: Json | str | None = None
    structured_outputs: StructuredOutputs | None = None

    def _settings(self, **of_the_route: object) -> Json:
        settings = self.values_of(_SETTINGS)
        settings["json_schema"] = self._schema()
        return without_none(settings | of_the_route)

    def _schema(self) -> Json | str | None:
        candidates = [self.json_schema, self.guided_json]
        if self.response_format:
            candidates.append(self.response_format.to_schema())
        if self.structured_outputs:
            candidates.append(self.structured_outputs.json_schema)
        schemas = [schema for schema in candidates if schema is not None]
        if len(schemas) > 1:
            message = "The request gives a JSON schema in more than one field. Keep one."
            raise RequestError(message, field="response_format")
        check_embedded(schema for schema in schemas if isinstance(schema, str))
        return schemas[0] if schemas else None


class CompletionBody(Body):
    neutral_values: ClassVar[NeutralValues] = {**Body.neutral_values, "add_special_tokens": True}

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _from_boolean(cls, value: object) -> object:
        """As a chat asks for them: true means with no alternatives."""
        if isinstance(value, bool):
            return 0 if value else None
        return value

    @property
    def prompts(self) -> list[Any]:
        match self.prompt:
            case [str() | list(), *_]:
                return list(self.prompt)
        return [self.prompt]  # one text, or the token ids of one

    def job(self) -> Job:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError(
                "max_tokens must be at least 1, unless echo asks only for the prompt.", field="max_tokens"
            )
        is_scored = self.logprobs is not None
        scores_prompt = self.echo and (is_scored or self.max_tokens == 0)
        settings = self._settings(
            max_tokens=_DEFAULT_COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens,
            logprobs=is_scored,
            top_logprobs=self.logprobs,
            prompt_logprobs=scores_prompt,
        )
        return Job(
            prompts=self.prompts,
            model=self.model,
            settings=settings,
            copies=self.n,
            # A prompt's scores come with the end of its answer, and must be sent before the answer.
            streaming=self.stream and not scores_prompt,
            with_prompt_tokens=self.echo,
            with_prompt_offsets=self.echo and is_scored,
        )


class ChatBody(Body):
    neutral_values: ClassVar[NeutralValues] = {
        **Body.neutral_values,
        "echo": False,
        "tools": [],
        "add_special_tokens": False,
    }

    messages: Items[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: object) -> object:
        """The engine would refuse too many as well, but only after each had been validated here."""
        if isinstance(messages, list):
            check_message_count(len(messages))
        return messages

    def job(self) -> Job:
        max_tokens = self.max_tokens
        if self.max_completion_tokens is not None:  # OpenAI's newer name for it
            max_tokens = self.max_completion_tokens
        if max_tokens == 0:
            raise RequestError("max_tokens must be at least 1.", field="max_tokens")
        check_embedded(text for message in self.messages for text in message.arguments_texts())
        settings = self._settings(
            max_tokens=max_tokens,
            logprobs=self.logprobs or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return Job(
            prompts=[messages],
            model=self.model,
            settings=settings,
            chat=True,
            copies=self.n,
            streaming=self.stream,
        )
