"""The bodies of OpenAI's requests, and the jobs that they mean."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from lorakit.base.settings import DefaultLimit
from lorakit.server.http.failures import FieldError
from lorakit.server.protocols.bodies import Alternatives, Copies, Items, Name, NeutralValues, Strict
from lorakit.server.service.protocol import Job, Json


class _Sampling(Strict):
    """The fields that have the names of the engine's settings."""

    max_tokens: int | float | None = None
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json | None = None
    cache_salt: Name | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(Strict):
    without_effect = frozenset({"name", "description", "strict"})  # it is always enforced

    json_schema: Json = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: Json | None = Field(None, alias="schema")  # LoRAX's spelling

    def wanted(self) -> Json | None:
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if self.type == "json_object" and schema is None:
            return {"type": "object"}
        if (self.type == "text") != (schema is None):
            raise FieldError(
                "response_format", 'response_format needs a schema with "json_schema", and none with "text".'
            )
        return schema


class StructuredOutputs(Strict):
    json_schema: Json | str = Field(alias="json")


class Body(_Sampling):
    without_effect = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
    )
    neutral_values: ClassVar[NeutralValues] = {
        "best_of": (1,),
        "suffix": ("",),
        "modalities": (["text"],),
        # vLLM's
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "chat_template_kwargs": ({},),
    }

    model: Name | None = None
    n: Copies = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    json_schema: Json | str | None = None
    guided_json: Json | str | None = None  # this and the next are vLLM's
    structured_outputs: StructuredOutputs | None = None

    def _job(self, prompts: list[Any], settings: Json, **more: Any) -> Job:
        shared = {name: getattr(self, name) for name in _Sampling.model_fields} | {"json_schema": self._schema()}
        given = {name: value for name, value in (shared | settings).items() if value is not None}
        return Job(prompts=prompts, model=self.model, settings=given, copies=self.n, **more)

    def _schema(self) -> Json | str | None:
        spellings = (
            self.response_format.wanted() if self.response_format else None,
            self.structured_outputs.json_schema if self.structured_outputs else None,
            self.json_schema,
            self.guided_json,
        )
        schemas = [schema for schema in spellings if schema is not None]
        if len(schemas) > 1:
            raise FieldError("response_format", "The request gives a JSON schema in more than one field. Keep one.")
        return schemas[0] if schemas else None


class CompletionBody(Body):
    neutral_values: ClassVar[NeutralValues] = {**Body.neutral_values, "add_special_tokens": (True,)}

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _from_flag(cls, value: object) -> object:
        return (0 if value else None) if isinstance(value, bool) else value

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    def job(self) -> Job:
        if self.max_tokens == 0 and not self.echo:
            raise FieldError("max_tokens", "max_tokens must be at least 1, unless echo asks only for the prompt.")
        is_scored = self.logprobs is not None
        scores_prompt = self.echo and (is_scored or self.max_tokens == 0)
        settings: Json = {"logprobs": is_scored, "top_logprobs": self.logprobs, "prompt_logprobs": scores_prompt}
        settings["max_tokens"] = DefaultLimit(16) if self.max_tokens is None else self.max_tokens
        # A prompt's scores come with the end of its answer, and must be sent before the answer.
        return self._job(self.prompts, settings, streaming=self.stream and not scores_prompt, spell_prompt=self.echo)


class ImageUrl(Strict):
    neutral_values: ClassVar[NeutralValues] = {"detail": ("auto", "high", "original")}

    url: str


class TextPart(Strict):
    without_effect = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


class Message(Strict):
    """Only what is listed here reaches the engine, which in Python would also take paths."""

    without_effect = frozenset({"annotations", "parsed"})  # which come back with a reply that is appended as it is
    neutral_values: ClassVar[NeutralValues] = {"tool_calls": ([],)}

    role: str
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Json] | None = None
    tool_call_id: str | None = None


class ChatBody(Body):
    neutral_values: ClassVar[NeutralValues] = {
        **Body.neutral_values,
        "echo": (False,),
        "tools": ([],),
        "add_special_tokens": (False,),
    }

    messages: Items[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None

    def job(self) -> Job:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if limit == 0:
            raise FieldError("max_tokens", "max_tokens must be at least 1.")
        settings = {
            "max_tokens": limit,
            "logprobs": self.logprobs or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return self._job([messages], settings, chat=True, streaming=self.stream)
