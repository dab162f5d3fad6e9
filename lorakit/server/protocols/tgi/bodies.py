"""The bodies of LoRAX's and TGI's requests, and the jobs that they mean."""

import secrets
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from lorakit.base.errors import RequestError
from lorakit.server.http.json_limits import check_structure, parse_json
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
from lorakit.server.protocols.openai.bodies import ResponseFormat
from lorakit.server.service.protocol import Job, Json, ModelChoice

# The parameters that have the name and the meaning of one of the engine's settings.
_SETTINGS = ("top_k", "top_p", "stop", "repetition_penalty", "frequency_penalty", "presence_penalty")
_SEED_BITS = 52  # JavaScript's numbers hold 53, and each further answer adds one to the seed

Positive = Annotated[int, Field(ge=1)]


class MergedAdapters(StrictModel):
    ignored_fields = frozenset({"density", "majority_sign_method"})  # they do not affect a linear merge

    ids: Annotated[Items[Name], Field(max_length=64)]
    weights: Items[float]
    merge_strategy: Literal["linear"] = "linear"

    def blend(self) -> dict[str, float]:
        has_repeats = len(set(self.ids)) < len(self.ids)
        if has_repeats or len(self.weights) != len(self.ids):
            raise RequestError("merged_adapters needs one weight for each of its ids, and each id once.")
        return dict(zip(self.ids, self.weights, strict=True))


class RegexGrammar(StrictModel):
    type: Literal["regex"]
    value: str


class Grammar(StrictModel):
    type: Literal["json", "json_schema"]
    value: Json

    @field_validator("value", mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        text = value.encode()
        check_structure(text)
        return parse_json(text)

    def to_schema(self) -> Json:
        """With the type "json_schema", the schema may be wrapped with a name, as at OpenAI."""
        wrapped = self.value.get("schema")
        if self.type == "json_schema" and isinstance(wrapped, dict):
            return wrapped
        return self.value


@with_settings(_SETTINGS)
class Parameters(StrictModel):
    ignored_fields = frozenset({"api_token"})  # the hub is read with the server's own
    neutral_values: ClassVar[NeutralValues] = {"watermark": False, "typical_p": 1, "adapter_id": ""}

    adapter_id: Name | None = None
    adapter_source: Literal["local", "hub"] | None = None  # the id itself tells which
    merged_adapters: MergedAdapters | None = None
    do_sample: bool = False
    max_new_tokens: Positive | None = None
    ignore_eos_token: bool = False
    temperature: float | None = None
    seed: int | None = None
    stop: Items[str] | None = None
    best_of: Copies = 1
    truncate: Positive | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: Alternatives = 0  # LoRAX's
    top_n_tokens: Alternatives = 0  # TGI's
    response_format: ResponseFormat | None = None  # LoRAX's
    grammar: Annotated[Grammar | RegexGrammar, Field(discriminator="type")] | None = None  # TGI's

    def model(self) -> ModelChoice:
        if self.adapter_id and self.merged_adapters:
            raise RequestError("Give adapter_id or merged_adapters, and not both.")
        return self.merged_adapters.blend() if self.merged_adapters else self.adapter_id

    def settings(self, streaming: bool) -> Json:
        alternatives = max(self.return_k_alternatives, self.top_n_tokens)
        lists_tokens = streaming or self.details or self.decoder_input_details
        settings: Json = self.values_of(_SETTINGS) | {
            "max_tokens": self.max_new_tokens,
            "ignore_eos": self.ignore_eos_token,
            "logprobs": lists_tokens or alternatives > 0 or self.best_of > 1,
            "top_logprobs": alternatives,
            "prompt_logprobs": self.decoder_input_details,
            **self._constraint(),
        }
        if self._samples(settings["top_k"], settings["top_p"]):
            settings["temperature"] = self.temperature or 1.0
            # The reply tells the seed, so one is drawn here and not by the engine.
            settings["seed"] = secrets.randbits(_SEED_BITS) if self.seed is None else self.seed
        elif self.best_of > 1:
            raise RequestError("best_of needs sampling. Set do_sample, or a temperature.")
        return without_none(settings)

    def _samples(self, top_k: int | None, top_p: float | None) -> bool:
        """As in TGI, a setting that only sampling could use turns it on."""
        if self.temperature == 0:
            return False
        has_temperature = self.temperature not in (None, 1)
        has_cutoff = top_p not in (None, 1) or bool(top_k)
        return self.do_sample or has_temperature or has_cutoff

    def _constraint(self) -> Json:
        if self.grammar and self.response_format:
            raise RequestError("Give grammar or response_format, and not both.")
        given = self.grammar or self.response_format
        if isinstance(given, RegexGrammar):
            return {"regex": given.value}
        return {"json_schema": given.to_schema()} if given else {}


class GenerateBody(StrictModel):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False

    def job(self, streaming: bool) -> Job:
        parameters = self.parameters
        if streaming and (parameters.best_of > 1 or parameters.decoder_input_details):
            raise RequestError("A stream cannot have best_of or decoder_input_details.")
        return Job(
            prompts=[self.inputs],
            model=parameters.model(),
            settings=parameters.settings(streaming),
            copies=parameters.best_of,
            streaming=streaming,
            truncate=parameters.truncate,
            with_prompt_tokens=parameters.decoder_input_details,
        )
