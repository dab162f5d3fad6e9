"""The bodies of OpenAI's requests, and the jobs that they mean."""

from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, field_validator

from lorakit.base.errors import RequestError
from lorakit.base.settings import DefaultLimit
from lorakit.server.http.json_limits import check_embedded
from lorakit.server.protocols.bodies import (
    Alternatives,
    Copies,
    Items,
    Name,
    NeutralValues,
    Prompts,
    StrictModel,
    as_batch,
    with_settings,
    without_none,
)
from lorakit.server.protocols.chats import ENGINE_SETTINGS, Messages, TemplateFields, effort_variables
from lorakit.server.protocols.openai.messages import Message, conversation_of
from lorakit.server.service.protocol import Job, Json

# They steer OpenAI's accounts and caches, and change no answer.
ACCOUNT_FIELDS = frozenset(
    {"user", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
_DEFAULT_COMPLETION_TOKENS = DefaultLimit(16)

_Value = TypeVar("_Value")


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
    """vLLM's."""

    neutral_values: ClassVar[NeutralValues] = {
        "disable_fallback": False,
        "disable_any_whitespace": False,
        "disable_additional_properties": False,
    }

    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


@with_settings(ENGINE_SETTINGS)
class Body(StrictModel):
    """What completions and chats have in common."""

    ignored_fields = ACCOUNT_FIELDS | {"metadata", "store"}
    neutral_values: ClassVar[NeutralValues] = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        # vLLM's
        "use_beam_search": False,
        "include_stop_str_in_output": False,
    }

    model: Name | None = None
    n: Copies = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Settings whose type or default differs from the engine's
    max_tokens: int | float | None = None
    temperature: float = 1.0
    cache_salt: Name | None = None
    # Other ways to give json_schema, regex and choice. All but the first are vLLM's
    response_format: ResponseFormat | None = None
    json_schema: Json | str | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    # vLLM's, for trainers
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _settings(self, **of_the_route: object) -> Json:
        settings = self.values_of(ENGINE_SETTINGS)
        structured = self.structured_outputs
        settings["json_schema"] = self._schema()
        settings["regex"] = _only_one("regex", [settings["regex"], self.guided_regex, structured.regex])
        settings["choice"] = _only_one("choice", [settings["choice"], self.guided_choice, structured.choice])
        return without_none(settings | of_the_route)

    def _schema(self) -> Json | str | None:
        candidates = [self.json_schema, self.guided_json, self.structured_outputs.json_schema]
        if self.response_format:
            candidates.append(self.response_format.to_schema())
        if self.structured_outputs.json_object:
            candidates.append({"type": "object"})
        schema = _only_one("a JSON schema", candidates, field="response_format")
        if isinstance(schema, str):
            check_embedded([schema])
        return schema


def _only_one(what: str, spellings: list[_Value | None], field: str | None = None) -> _Value | None:
    given = [value for value in spellings if value is not None]
    if len(given) > 1:
        raise RequestError(f"The request gives {what} in more than one field. Keep one.", field=field or what)
    return given[0] if given else None


class CompletionBody(Body):
    neutral_values: ClassVar[NeutralValues] = {
        **Body.neutral_values,
        "add_special_tokens": True,
        "add_generation_prompt": True,
        "continue_final_message": False,
        "chat_template_kwargs": {},
    }

    prompt: Prompts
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
        return as_batch(self.prompt)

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
            with_prompt_tokens=self.echo or self.return_token_ids,
            with_prompt_offsets=self.echo and is_scored,
        )


class ChatBody(Body, TemplateFields):
    ignored_fields = Body.ignored_fields | {"verbosity"}
    neutral_values: ClassVar[NeutralValues] = {
        **Body.neutral_values,
        "echo": False,
        "tools": [],
        "add_special_tokens": False,
        "include_reasoning": True,
    }

    messages: Messages[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Name | None = None
    return_prompt_text: bool = False  # vLLM's

    @property
    def asks_for_prompt(self) -> bool:
        return self.return_token_ids or self.return_prompt_text

    def job(self) -> Job:
        max_tokens = self.max_tokens
        if self.max_completion_tokens is not None:  # OpenAI's newer name for it
            max_tokens = self.max_completion_tokens
        if max_tokens == 0:
            raise RequestError("max_tokens must be at least 1.", field="max_tokens")
        settings = self._settings(
            max_tokens=max_tokens,
            logprobs=self.logprobs or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            **self.template_settings(effort_variables(self.reasoning_effort)),
        )
        return Job(
            prompts=[conversation_of(self.messages)],
            model=self.model,
            settings=settings,
            chat=True,
            copies=self.n,
            streaming=self.stream,
            with_prompt_tokens=self.asks_for_prompt,
        )
