"""The bodies of LoRAX's and TGI's requests, and the jobs that they mean."""

import json
import secrets
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from lorakit.base.errors import RequestError
from lorakit.server.http.limits import check_structure
from lorakit.server.protocols.bodies import Alternatives, Copies, Items, Name, NeutralValues, Strict
from lorakit.server.protocols.openai.bodies import ResponseFormat
from lorakit.server.service.protocol import Job, Json, ModelChoice

Positive = Annotated[int, Field(ge=1)]


class MergedAdapters(Strict):
    without_effect = frozenset({"density", "majority_sign_method"})  # on a linear merge

    ids: Annotated[Items[Name], Field(max_length=64)]
    weights: Items[float]
    merge_strategy: Literal["linear"] = "linear"

    def blend(self) -> dict[str, float]:
        if not len(self.weights) == len(self.ids) == len(set(self.ids)):
            raise RequestError("merged_adapters needs one weight for each of its ids, and each id once.")
        return dict(zip(self.ids, self.weights, strict=True))


class Grammar(Strict):
    type: Literal["json", "json_schema"]
    value: Json

    @field_validator("value", mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        check_structure(value.encode())
        return json.loads(value)

    def wanted(self) -> Json:
        named = self.value.get("schema") if self.type == "json_schema" else None
        return named if isinstance(named, dict) else self.value


class Parameters(Strict):
    without_effect = frozenset({"api_token"})  # the hub is read with the server's own
    neutral_values: ClassVar[NeutralValues] = {"watermark": (False,), "typical_p": (1,), "adapter_id": ("",)}

    adapter_id: Name | None = None
    adapter_source: Literal["local", "hub"] | None = None  # the id itself tells which
    merged_adapters: MergedAdapters | None = None
    do_sample: bool = False
    max_new_tokens: Positive | None = None
    ignore_eos_token: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Items[str] | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    best_of: Copies = 1
    truncate: Positive | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: Alternatives = 0  # LoRAX's
    top_n_tokens: Alternatives = 0  # TGI's
    response_format: ResponseFormat | None = None  # LoRAX's
    grammar: Grammar | None = None  # TGI's

    def model(self) -> ModelChoice:
        if self.adapter_id and self.merged_adapters:
            raise RequestError("Give adapter_id or merged_adapters, and not both.")
        return self.merged_adapters.blend() if self.merged_adapters else self.adapter_id

    def settings(self) -> Json:
        same = ("top_k", "top_p", "stop", "repetition_penalty", "frequency_penalty", "presence_penalty")
        settings = {name: getattr(self, name) for name in same} | {
            "max_tokens": self.max_new_tokens,
            "ignore_eos": self.ignore_eos_token,
            "top_logprobs": max(self.return_k_alternatives, self.top_n_tokens),
            "json_schema": self._schema(),
        }
        if self._samples():
            # The reply tells the seed, so one is drawn here. JavaScript's numbers hold 53 bits.
            settings |= {
                "temperature": self.temperature or 1.0,
                "seed": secrets.randbits(52) if self.seed is None else self.seed,
            }
        elif self.best_of > 1:
            raise RequestError("best_of needs sampling. Set do_sample, or a temperature.")
        return {name: value for name, value in settings.items() if value is not None}

    def _samples(self) -> bool:
        """As in TGI, a setting that only sampling could use turns it on."""
        is_shaped = self.temperature not in (None, 1) or self.top_p not in (None, 1) or bool(self.top_k)
        return self.temperature != 0 and (self.do_sample or is_shaped)

    def _schema(self) -> Json | None:
        if self.grammar and self.response_format:
            raise RequestError("Give grammar or response_format, and not both.")
        given = self.grammar or self.response_format
        return given.wanted() if given else None


class GenerateBody(Strict):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False

    def job(self, streaming: bool) -> Job:
        given = self.parameters
        if streaming and (given.best_of > 1 or given.decoder_input_details):
            raise RequestError("A stream cannot have best_of or decoder_input_details.")
        scores = {
            "logprobs": streaming or given.details or given.decoder_input_details or given.best_of > 1,
            "prompt_logprobs": given.decoder_input_details,
        }
        return Job(
            prompts=[self.inputs],
            model=given.model(),
            settings=given.settings() | scores,
            copies=given.best_of,
            streaming=streaming,
            spell_prompt=given.decoder_input_details,
            truncate=given.truncate,
        )
