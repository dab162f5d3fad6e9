"""Finds a value in a config.json that no model can have. transformers checks little more than their types."""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lorakit.base.checks import LARGEST_COUNT

_MOST_LAYERS = 1024
_LAYER_COUNT = re.compile(r"num_\w*layers|n_layers?|depth")


@dataclass(frozen=True)
class _Range:
    least: float
    most: float
    is_whole: bool = False
    is_optional: bool = False
    items: int | None = None  # for a list of such numbers

    def holds(self, value: object) -> bool:
        if value is None:
            return self.is_optional
        if self.items is None:
            return self._holds_number(value)
        return isinstance(value, list | tuple) and len(value) == self.items and all(map(self._holds_number, value))

    def _holds_number(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int if self.is_whole else int | float):
            return False
        return self.least <= value <= self.most

    def __str__(self) -> str:
        number = "whole number" if self.is_whole else "number"
        what = f"a list of {self.items} {number}s" if self.items else f"a {number}"
        return f"{what} from {self.least:.10g} to {self.most:.10g}"


# The upper bounds are far above any published model's. They keep a slip from filling the memory.
_WIDTH = _Range(1, 2**20, is_whole=True)
_COUNT = _Range(1, LARGEST_COUNT, is_whole=True)
_EXPERTS = _Range(0, 2**12, is_whole=True)
_MULTIPLIER = _Range(-1e6, 1e6)
_DIVISOR = _Range(1e-6, 1e6)
_CAP = _Range(0, 1e6, is_optional=True)

# By a pattern for the names of the fields, in the config or in an object within it.
_RANGES = {
    r"num_hidden_layers|depth": _Range(1, _MOST_LAYERS, is_whole=True),
    r"hidden_size|num_(attention_)?heads|block_multiple_of|decoder_sparse_step|conv_L_cache": _WIDTH,
    r"linear_\w+_(heads|dim)|mamba_(n_heads|n_groups|d_head|d_state|d_conv)": _WIDTH,
    r"(global_)?head_dim|num_(global_)?key_value_heads": replace(_WIDTH, is_optional=True),
    r"vocab_size|max_position_embeddings": _COUNT,
    r"sliding_window": replace(_COUNT, is_optional=True),
    r"image_size|patch_size|spatial_merge_size|pooling_kernel_size": _Range(1, 2**12, is_whole=True),
    r"num_(local_)?experts|num_experts_per_tok|top_k_experts": replace(_EXPERTS, is_optional=True),
    r"(rms_|layer_)?norm_eps": _Range(0, 1e6),
    r"(embedding|residual|attention)_multiplier|llama_4_scaling_beta|routed_scaling_factor": _MULTIPLIER,
    r"logits_scaling|query_pre_attn_scalar|swiglu_(limit|alpha)": _DIVISOR,
    r"(final|attn)_logit_softcapping|block_ffn_dim_multiplier": _CAP,
    r"time_step_limit": _Range(0, math.inf, is_optional=True, items=2),
    r"rope_theta": _Range(2, 1e18),
    r"partial_rotary_factor": _Range(0, 1),
    r"original_max_position_embeddings": _Range(1, LARGEST_COUNT, is_optional=True),
    r"mrope_section": _Range(0, 2**20, is_whole=True, items=3),
}


def fault_of_any_model(fields: Mapping[str, Any]) -> str | None:
    """From the file, before transformers reads it, since that makes lists with an entry for each layer."""
    names = fields.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return f"its architectures must be a list of names, not {reprlib.repr(names)}"
    for name, value in _nested_fields(fields):
        if isinstance(value, int) and value > _MOST_LAYERS and _LAYER_COUNT.fullmatch(name):
            return f"its {name} must be at most {_MOST_LAYERS}, not {reprlib.repr(value)}"
    return None


def fault_on_fast_path(config: Any) -> str | None:
    """Of a language model or a tower that lorakit builds itself."""
    # Some programs write null for fields that the model does not have.
    fields = {name: each for name, each in config.to_dict().items() if each is not None or hasattr(type(config), name)}
    for name, value in _nested_fields(fields):
        for names, allowed in _RANGES.items():
            if re.fullmatch(names, name) and not allowed.holds(value):
                return f"its {name} must be {allowed}, not {reprlib.repr(value)}"
    return None


def _nested_fields(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    waiting = [fields]
    while waiting:
        for name, value in waiting.pop().items():
            yield str(name), value
            if isinstance(value, Mapping) and name != "label2id":  # a label may have any name
                waiting.append(value)
