"""The settings as types, for mypy and editors. `make generated` writes this file from their declarations."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from re import Pattern
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    import torch


class EngineKeywords(TypedDict, total=False):
    adapters: Mapping[str, Any] | None
    adapter_dir: str | PathLike[str] | None
    adapter_memory: int | str | None
    watch: bool | None
    allow_unknown_fields: bool | None
    revision: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    device: str | torch.device | None
    dtype: str | torch.dtype | None
    backend: str | None
    threads: int | None
    quantize: str | None
    prefix_caching: bool | None
    kv_cache_tokens: int | str | None
    max_batch_tokens: int | str | None
    max_model_len: int | str | None
    image_cache_memory: int | str | None
    max_image_tiles: int | None
    speculative: str | PathLike[str] | None
    speculative_tokens: int | None
    draft_adapters: Mapping[str, Any] | None


class EvaluationKeywords(TypedDict, total=False):
    columns: Mapping[str, str] | None
    chat: bool | None
    system: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    limit: int | None
    skip_bad_rows: bool | None
    loss_on: str | None
    eval_batch_size: int | None
    max_length: int | None
    outputs: bool | None
    max_tokens: int | None
    stop: str | Collection[str] | None
    rank_by: str | None
    progress: bool | None


class ServerKeywords(TypedDict, total=False):
    served_model_name: str | Collection[str] | None
    logprobs_mode: str | None
    api_key: str | Collection[str] | None
    admin_key: str | Collection[str] | None
    allow_host: str | Collection[str] | None
    allow_origin: str | Collection[str] | None
    allow_image_host: str | Collection[str] | None
    allow_folder: str | PathLike[str] | Collection[str | PathLike[str]] | None
    allow_hub: bool | None
    max_concurrent_requests: int | None
    drain_seconds: float | None
    otlp_endpoint: str | None
    trace_text: bool | None


class OneGenerateKeywords(TypedDict, total=False):
    adapter: str | Mapping[str, float] | None
    images: Any | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Collection[str] | None
    stop_token_ids: Collection[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: bool | None
    prompt_logprobs: bool | None
    top_logprobs: int | None
    logprobs_mode: str | None
    cache_salt: str | None
    json_schema: Mapping[str, Any] | str | type[Any] | None
    choice: Collection[str] | None
    regex: str | Pattern[str] | None


class OneChatKeywords(OneGenerateKeywords, total=False):
    system: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None
    tool_choice: str | Mapping[str, Any] | Callable[..., object] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | str | None
    add_generation_prompt: bool | None


class GenerateKeywords(OneGenerateKeywords, total=False):
    n: int | None


class ChatKeywords(OneChatKeywords, total=False):
    n: int | None


class ClassifyKeywords(TypedDict, total=False):
    adapter: str | Mapping[str, float] | None
    images: Any | None
    system: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_salt: str | None
    truncate_prompt_tokens: int | None
    add_generation_prompt: bool | None


class EmbedKeywords(ClassifyKeywords, total=False):
    pooling: str | None
    dimensions: int | None
    prompt_name: str | None
    prompt: str | None
