"""The options of an engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeAlias

from lorakit.checks import Checker
from lorakit.errors import OptionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("auto", "float32", "bfloat16", "float16")
BACKENDS = ("auto", "cpu", "reference")

Source: TypeAlias = str | os.PathLike[str]

_check = Checker(OptionError)


@dataclass(frozen=True)
class EngineOptions:
    """An option that is None is fitted to the model and the machine."""

    adapters: Mapping[str, Source] = field(default_factory=dict)
    adapter_dir: Source | None = None
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    prefix_caching: bool = True
    kv_cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_model_len: int | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        _check.names("option", options, [option.name for option in fields(cls)])
        return cls(**{name: _parse(name, value) for name, value in options.items() if value is not None})


def _parse(name: str, value: Any) -> Any:
    match name:
        case "adapters" if not isinstance(value, Mapping):
            raise _check.refuse(name, "a dict from names to sources", value)
        case "adapter_dir" if not isinstance(value, str | os.PathLike):
            raise _check.refuse(name, "a path", value)
        case "revision":
            return _check.text(name, value)
        case "device":
            return str(value)
        case "dtype":
            return _check.choice(name, str(value).removeprefix("torch."), DTYPES)
        case "backend":
            return _check.choice(name, value, BACKENDS)
        case "prefix_caching":
            return _check.flag(name, value)
        case "threads":
            return _check.whole(name, value, 1, 1024)
        case "kv_cache_tokens" | "max_batch_tokens" | "max_model_len":
            return _check.whole(name, value, 1)
    return value
