"""Measures transformers' caches, whatever their class."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from lorakit.backends.protocol import CacheLayout, CacheShape, StateShape

# The names under which a model takes its cache and gives it back. Most have the first.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class CacheSize(NamedTuple):
    tokens: int
    bytes_by_window: Counter[int]  # of the layers that keep so many tokens, or with 0 all of them

    @staticmethod
    def of(cache: Any, tokens: int) -> "CacheSize":
        sizes: Counter[int] = Counter()
        seen: set[int] = set()
        for layer in getattr(cache, "layers", ()):
            sizes[getattr(layer, "sliding_window", None) or 0] += _tensor_bytes(layer, seen)
        sizes[0] += _tensor_bytes(cache, seen)
        return CacheSize(tokens, sizes)


def layout_of_growth(before: CacheSize, after: CacheSize, dtype: torch.dtype) -> CacheLayout:
    """A layout that takes as much memory as this cache, so that the engine shares out what is really there."""
    growth = after.bytes_by_window - before.bytes_by_window
    added_tokens = after.tokens - before.tokens
    fixed_bytes = before.bytes_by_window.total() - before.tokens * growth.total() // added_tokens
    floats = math.ceil(fixed_bytes / torch.float32.itemsize)
    return CacheLayout(
        full=_shape_of_size(growth[0] / added_tokens, dtype),
        windowed=_shape_of_size((growth.total() - growth[0]) / added_tokens, dtype),
        window=max(growth, default=0),
        state=StateShape(layers=1, floats=floats) if floats > 0 else None,
    )


def _shape_of_size(token_bytes: float, dtype: torch.dtype) -> CacheShape | None:
    head_size = math.ceil(token_bytes / CacheShape(layers=1, heads=1, head_size=1).token_bytes(dtype))
    return CacheShape(layers=1, heads=1, head_size=head_size) if head_size else None


def tensors_in(holder: Any, seen: set[int], attribute: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Those of a cache or of a part of one, each with the name of the attribute that holds it."""
    if id(holder) in seen or isinstance(holder, nn.Module | PreTrainedConfig | type):
        return
    seen.add(id(holder))
    if isinstance(holder, torch.Tensor):
        if holder.ndim:  # a single number is a length or a window
            yield attribute, holder
    elif isinstance(holder, list | tuple | Mapping):
        for part in holder.values() if isinstance(holder, Mapping) else holder:
            yield from tensors_in(part, seen, attribute)
    else:
        for name, part in getattr(holder, "__dict__", {}).items():
            yield from tensors_in(part, seen, name)


def _tensor_bytes(holder: Any, seen: set[int]) -> int:
    return sum(tensor.nbytes for _, tensor in tensors_in(holder, seen))
