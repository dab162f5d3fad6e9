"""The options of an engine."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeAlias

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("auto", "float32", "bfloat16", "float16")
BACKENDS = ("auto", "cpu", "cuda", "reference")

Source: TypeAlias = str | os.PathLike[str]

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)

_check = Checker(OptionError)


@dataclass(frozen=True)
class EngineOptions:
    """An option that is None is fitted to the model and the machine."""

    adapters: Mapping[str, Any] = field(default_factory=dict)
    adapter_dir: Source | None = None
    adapter_memory: int | None = None
    watch: bool = False
    allow_unknown_fields: bool = False
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    quantize: str | None = None
    prefix_caching: bool = True
    kv_cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_model_len: int | None = None
    image_cache_memory: int | None = None
    max_image_tiles: int | None = None
    speculative: Source = "ngram"
    speculative_tokens: int | None = None
    draft_adapters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        _check.names("option", options, [option.name for option in fields(cls)])
        return cls(**{name: _parse(name, value) for name, value in options.items() if value is not None})


def _parse(name: str, value: Any) -> Any:
    match name:
        case "adapters" | "draft_adapters" if not isinstance(value, Mapping):
            raise _check.refuse(name, "a dict from names to sources", value)
        case "adapter_dir" if not isinstance(value, str | os.PathLike):
            raise _check.refuse(name, "a path", value)
        case "speculative" if not isinstance(value, str | os.PathLike):
            raise _check.refuse(name, '"off", "ngram", or a draft model', value)
        case "speculative_tokens":
            return _check.whole(name, value, 0, 64)
        case "revision":
            return _check.text(name, value)
        case "device":
            return str(value)
        case "dtype":
            return _check.choice(name, str(value).removeprefix("torch."), DTYPES)
        case "quantize":
            return _check.choice(name, value, ("int8",))
        case "backend":
            return _check.choice(name, value, BACKENDS)
        case "adapter_memory" | "image_cache_memory":
            return _parse_size(name, value)
        case "prefix_caching" | "watch" | "allow_unknown_fields":
            return _check.flag(name, value)
        case "threads":
            return _check.whole(name, value, 1, 1024)
        case "kv_cache_tokens" | "max_batch_tokens" | "max_model_len" | "max_image_tiles":
            return _check.whole(name, value, 1)
    return value


def _parse_size(name: str, value: object) -> int:
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip())):
            raise _check.refuse(name, 'a number of bytes, or a size such as "512MiB" or "2GB"', value)
        number, prefix, binary = match.groups()
        value = int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    return _check.whole(name, value, 1, 2**63)
