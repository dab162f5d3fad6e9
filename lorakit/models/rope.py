"""RoPE frequencies from a transformers config, and the lengths up to which they hold."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


@dataclass(frozen=True)
class Lengths:
    """Dynamic RoPE changes every frequency past `context`, so the context ends there."""

    context: int
    short_rope: int | None = None  # LongRoPE has other frequencies for sequences longer than this


def parameters_of(config: Any, layer_type: str) -> dict[str, Any]:
    parameters: dict[str, Any] = config.rope_parameters
    by_layer_type: dict[str, Any] = parameters.get(layer_type, parameters)
    return by_layer_type


def frequencies(config: Any, layer_type: str, head_size: int) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The frequencies for short sequences, those for long ones, and the amplitude."""
    parameters = parameters_of(config, layer_type)
    kind = parameters["rope_type"]
    if kind == "default":
        # Of these families, only Phi-3 reads the factor for plain RoPE.
        turned = int(head_size * (parameters.get("partial_rotary_factor", 1) if config.model_type == "phi3" else 1))
        plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, turned, 2, dtype=torch.float32) / turned)
        return plain, plain, 1.0
    which = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    short, amplitude = ROPE_INIT_FUNCTIONS[kind](config, **which)
    if kind != "longrope":
        return short, short, amplitude
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=parameters["original_max_position_embeddings"] + 1, **which)
    return short, long, amplitude


def lengths(config: Any) -> Lengths:
    parameters = getattr(config, "rope_parameters", None) or {}
    is_long_rope = parameters.get("rope_type") == "longrope"
    return Lengths(
        config.max_position_embeddings, parameters["original_max_position_embeddings"] if is_long_rope else None
    )
