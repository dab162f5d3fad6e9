"""Tinker trains a delta net's in_proj_qkv as three modules. This joins them into the one that the model has.

Their A matrices are stacked, and their B matrices go on a diagonal. That is the same update, at the sum of their ranks.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lorakit.base.errors import AdapterError
from lorakit.lora.config import parse_config
from lorakit.lora.files import Tensors
from lorakit.lora.keys import PEFT_PREFIX

_WHOLE = "in_proj_qkv"
_PARTS = ("in_proj_q", "in_proj_k", "in_proj_v")
_PART_KEY = re.compile(r"(?P<layer>.+\.linear_attn)\.in_proj_[qkv]\.lora_[AB]\.weight")


def may_be_tinkers(fields: Mapping[str, Any]) -> bool:
    """From the config alone, so that other adapters are spared a look at their keys."""
    targets = fields.get("target_modules")
    return not isinstance(targets, list) or any("in_proj_" in str(name) for name in targets)


def split_layers(keys: Iterable[str]) -> tuple[str, ...]:
    """The start of the keys of each layer whose projection is split."""
    matches = filter(None, map(_PART_KEY.fullmatch, keys))
    return tuple(sorted({match["layer"] for match in matches}))


def joined_fields(fields: Mapping[str, Any], layers: Iterable[str]) -> dict[str, Any]:
    config = parse_config(fields, allow_unknown_fields=True)
    if config.dora or config.lora_bias:
        raise AdapterError(f"{_WHOLE} is split in three, which is supported for plain LoRA only.")
    ranks = {}
    alphas = {}
    for layer in layers:
        module = layer.rpartition(PEFT_PREFIX)[2]
        parts = [f"{module}.{part}" for part in _PARTS]
        scale, *other_scales = {config.scale_of(part) for part in parts}
        if other_scales:
            raise AdapterError(
                f"rank_pattern or alpha_pattern gives the three parts of {module}.{_WHOLE} other scales."
            )
        rank = sum(map(config.rank_of, parts))
        # Without its wrappers, so that it matches through any of the model's classes.
        pattern = re.escape(".".join([*module.split(".")[-3:], _WHOLE]))
        ranks[pattern] = rank
        alphas[pattern] = scale * (math.sqrt(rank) if config.rank_stabilised else rank)
    joined = dict(fields)
    joined["rank_pattern"] = ranks | (fields.get("rank_pattern") or {})
    joined["alpha_pattern"] = alphas | (fields.get("alpha_pattern") or {})
    if isinstance(targets := fields.get("target_modules"), list):
        joined["target_modules"] = sorted({re.sub(r"in_proj_[qkv]$", _WHOLE, name) for name in targets})
    return joined


def joined_tensors(tensors: Tensors, layers: Iterable[str]) -> Tensors:
    joined = dict(tensors)
    for layer in layers:
        downs = [_take(joined, f"{layer}.{part}.lora_A.weight") for part in _PARTS]
        ups = [_take(joined, f"{layer}.{part}.lora_B.weight") for part in _PARTS]
        for part, down, up in zip(_PARTS, downs, ups, strict=True):
            if down.shape != (up.shape[1], downs[0].shape[1]):
                raise AdapterError(f"the tensors of {layer}.{part} have shapes that do not go together.")
        if len(ups[0]) != len(ups[1]):
            raise AdapterError(f"{layer}.{_PARTS[0]} and {_PARTS[1]} differ in their outputs, which no model's do.")
        if any(key.startswith(f"{layer}.{_WHOLE}.") for key in joined):
            raise AdapterError(f"it has tensors for both {layer}.{_WHOLE} and its parts. Save one adapter alone.")
        joined[f"{layer}.{_WHOLE}.lora_A.weight"] = torch.cat(downs)
        joined[f"{layer}.{_WHOLE}.lora_B.weight"] = torch.block_diag(*ups)
    return joined


def _take(tensors: Tensors, key: str) -> torch.Tensor:
    tensor = tensors.pop(key, None)
    if tensor is None or tensor.ndim != 2 or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise AdapterError(f"{_WHOLE} is split in three, but the matrix {key} is missing or damaged.")
    return tensor
