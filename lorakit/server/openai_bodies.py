"""The bodies of OpenAI's requests. Types are checked here, and values by the engine."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from lorakit.request import DefaultLimit

# Clients send these unasked. They pass at the value that changes nothing, and are refused at any other.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
}
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}


class _Sampling(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    max_tokens: int | float | None = None
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    cache_salt: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(_Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if not _changes_nothing(name, value)}

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _Sampling.model_fields}


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | float | None = DefaultLimit(16)


class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None

    def settings(self) -> dict[str, Any]:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().settings() | {"max_tokens": limit}


def _changes_nothing(name: str, value: object) -> bool:
    if value is None or name in _WITHOUT_EFFECT:
        return True
    # By type too: logprobs=0 asks for log-probabilities, though 0 == False.
    return any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL_VALUES.get(name, ()))
