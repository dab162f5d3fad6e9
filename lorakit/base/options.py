"""The options of an engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from lorakit.base.checks import Checker
from lorakit.base.declaration import Settings, ValueType, setting
from lorakit.base.errors import OptionError
from lorakit.base.value_types import BOOLEAN, SIZE, TEMPLATE_VARIABLES, TEXT, TOKEN_COUNT, choice, path_like, whole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PACKAGE = Path(__file__).parents[1]
_IN_A_WHEEL = _PACKAGE / "bundled_adapters"
# An editable install has them in its checkout.
EXAMPLE_ADAPTERS = _IN_A_WHEEL if _IN_A_WHEEL.is_dir() else _PACKAGE.parent / "adapters"

Source: TypeAlias = str | os.PathLike[str]

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # as in torch and vLLM


def _parse_dtype(check: Checker, name: str, value: object) -> str:
    dtype = str(value).removeprefix("torch.")
    return check.choice(name, _DTYPE_ALIASES.get(dtype, dtype), _DTYPES)


def _parse_named_sources(check: Checker, name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise check.refuse(name, "a dict from names to sources", value)
    return value


_DEVICE = ValueType(lambda check, name, value: str(value), "str | torch.device")
_DTYPE = ValueType(_parse_dtype, "str | torch.dtype")
_NAMED_SOURCES = ValueType(_parse_named_sources, "Mapping[str, Any]")


@dataclass(frozen=True)
class EngineOptions(Settings):
    """An option that is None is fitted to the model and the machine."""

    error = OptionError
    noun = "option"

    adapters: Mapping[str, Any] = setting(
        {},
        _NAMED_SOURCES,
        "The adapters to load at the start, as a dict from names to sources.",
        page="adapters.md",
    )
    adapter_dir: Source | None = setting(
        None,
        path_like("a path"),
        "A folder of adapters. Each subfolder is loaded when a request first names it.",
        page="adapters.md",
    )
    adapter_memory: int | None = setting(
        None,
        SIZE,
        "The most memory that loaded adapters may take. The least recently used make way.",
        page="adapters.md",
    )
    watch: bool = setting(
        False,
        BOOLEAN,
        "Reload an adapter when its files are saved again.",
        page="adapters.md",
    )
    allow_unknown_fields: bool = setting(
        False,
        BOOLEAN,
        "Load an adapter even if its config has fields that lorakit does not know.",
        page="adapters.md",
    )
    revision: str | None = setting(
        None,
        TEXT,
        "The model's branch, tag or commit on the hub.",
        shown="main, or the one that the adapters name if the model is left out",
    )
    chat_template_kwargs: Mapping[str, Any] = setting(
        {},
        TEMPLATE_VARIABLES,
        'Variables for the chat template, such as {"enable_thinking": false}. A request can set each of them anew.',
        page="prompts.md",
    )
    device: str = setting(
        "auto",
        _DEVICE,
        "A torch device, such as cpu or cuda:1. auto takes a CUDA GPU if there is one, and otherwise the CPU.",
    )
    dtype: str = setting(
        "auto",
        _DTYPE,
        "The type of the weights: float32, bfloat16 or, on a GPU, float16 (also called half). "
        "auto follows the model's files, but on a CPU it widens float16 to float32.",
    )
    backend: str = setting(
        "auto",
        choice("auto", "cpu", "cuda", "reference"),
        "Which kernels compute: cpu (compiled), cuda, or reference (plain torch, and slow). "
        "auto warns if it must take reference.",
    )
    threads: int | None = setting(
        None,
        whole(1, 1024),
        "CPU threads. On the reference backend this sets torch's own count.",
        shown="the cores that this process may use, within a container's limit",
    )
    quantize: str | None = setting(
        None,
        choice("int8", "nf4", "nf4-experts", "nf4-unsloth"),
        "Round the base model as it loads. nf4 gives the 4-bit base that QLoRA trains on. "
        "nf4-experts also rounds the experts, and nf4-unsloth leaves towers and Mamba layers whole, as Unsloth does. "
        "int8 holds it in 8 bits, on a CPU, and changes answers slightly.",
        shown="off",
        page="quantization.md",
    )
    prefix_caching: bool = setting(
        True,
        BOOLEAN,
        "When a prompt starts like an earlier one, reuse the work on that start, in blocks of 16 tokens.",
    )
    kv_cache_tokens: int | None = setting(
        None,
        TOKEN_COUNT,
        "How many tokens the KV cache holds. That is the memory for the attention keys and values of all requests. "
        "It also sizes the smaller caches of sliding windows and recurrent state. "
        "On a CPU, only the part that has been used takes memory.",
        shown="a quarter of the free memory (half on a GPU), and at most 64 full contexts",
    )
    max_batch_tokens: int | None = setting(
        None,
        TOKEN_COUNT,
        "The most tokens that one step computes. A longer prompt takes several steps, while other answers go on.",
        shown="256, or 2,048 on a GPU",
    )
    max_model_len: int | None = setting(
        None,
        TOKEN_COUNT,
        "The most tokens in a prompt and its answer together.",
        shown="the model's context length",
    )
    image_cache_memory: int | None = setting(
        None,
        SIZE,
        "The most memory for encoded images that are kept for reuse.",
        shown="256MiB, or a tenth of the free memory if that is less",
        page="vision.md",
    )
    max_image_tiles: int | None = setting(
        None,
        whole(1),
        "The most tiles that one image is cut into. Fewer are faster, and show the model less.",
        shown="the model's own",
        page="vision.md",
    )
    speculative: Source = setting(
        "ngram",
        path_like('"off", "ngram", or a draft model'),
        "How to guess tokens ahead, which saves steps and never changes an answer: off, ngram, or a draft model.",
        page="speculation.md",
    )
    speculative_tokens: int | None = setting(
        None,
        whole(0, 64),
        "How many tokens to guess at a time.",
        shown="as many as are measured to save time",
        page="speculation.md",
    )
    draft_adapters: Mapping[str, Any] = setting(
        {},
        _NAMED_SOURCES,
        "Adapters of the draft model, as a dict from the name of the adapter that each guesses for to its source.",
        page="speculation.md",
    )
