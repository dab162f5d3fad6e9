"""From the config of each family that the decoder knows to a spec."""

from collections.abc import Callable
from typing import Any

import torch

from lorakit.backends.protocol import ActivationName, AttentionStyle
from lorakit.models import rope
from lorakit.models.spec import ModelSpec

_ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
FULL, SLIDING = "full_attention", "sliding_attention"


def _llama(config: Any) -> dict[str, Any]:
    biases = {"input_bias": config.attention_bias, "output_bias": config.attention_bias}
    return biases | {"mlp_bias": config.mlp_bias}


def _qwen3(config: Any) -> dict[str, Any]:
    return {"input_bias": config.attention_bias, "output_bias": config.attention_bias, "head_norms": True}


def _gemma2(config: Any) -> dict[str, Any]:
    return _qwen3(config) | {
        "head_norms": False,
        "output_norms": True,
        "norm_offset": 1.0,
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping or 0.0,
        "scale": config.query_pre_attn_scalar**-0.5,
        "cap": config.attn_logit_softcapping or 0.0,
    }


def _granite(config: Any) -> dict[str, Any]:
    return _llama(config) | {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
        "scale": config.attention_multiplier,
    }


def _qwen_vl(config: Any) -> dict[str, Any]:
    return {"input_bias": True, "sections": config.rope_parameters.get("mrope_section", (16, 24, 24))}


def _mllama(config: Any) -> dict[str, Any]:
    crossing = tuple(index for index in range(config.num_hidden_layers) if index in config.cross_attention_layers)
    return {"cross_layers": crossing, "input_only_tokens": 8}


# The fields of the spec that each family sets, and attention's "scale", "cap", "sections" and "turning" layers.
_FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": lambda config: {},
    "qwen2": lambda config: {"input_bias": True},
    "qwen3": _qwen3,
    "phi3": lambda config: {"stored_fused": True},
    "gemma2": _gemma2,
    "gemma3_text": lambda config: _gemma2(config) | {"head_norms": True, "cap": 0.0},  # its layers ignore the cap
    "smollm3": lambda config: _llama(config) | {"turning": config.no_rope_layers},  # 1 there means RoPE
    "granite": _granite,
    "qwen2_5_vl_text": _qwen_vl,
    "mllama_text_model": _mllama,
}


def layer_types(config: Any) -> list[str]:
    """Llama and Granite have no window, whatever a stray field of their config says."""
    if config.model_type in ("llama", "granite"):
        return [FULL] * int(config.num_hidden_layers)
    everywhere = SLIDING if getattr(config, "sliding_window", None) else FULL
    stated = None if config.model_type in ("mistral", "phi3") else getattr(config, "layer_types", None)
    return list(stated or [everywhere] * config.num_hidden_layers)


def obstacle_to_decoder(config: Any) -> str | None:
    """Why our decoder cannot run this model, if it cannot."""
    if config.model_type not in _FAMILIES:
        return f"lorakit's decoder does not know the model type {config.model_type!r}"
    if _activation_of(config) not in _ACTIVATIONS:
        return f"lorakit's decoder does not have the activation {_activation_of(config)!r}"
    for layer_type in set(layer_types(config)):
        if layer_type not in (FULL, SLIDING):
            return f"lorakit's decoder has no {layer_type} layers"
        if (kind := rope.parameters_of(config, layer_type)["rope_type"]) not in rope.KINDS:
            return f"lorakit's decoder does not have the RoPE type {kind!r}"
    return None


def spec_from_config(config: Any) -> ModelSpec:
    fields = _FAMILIES[config.model_type](config)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    scale, cap = fields.pop("scale", head_size**-0.5), fields.pop("cap", 0.0)
    sections = tuple(fields.pop("sections", ()))
    layers = list(zip(layer_types(config), fields.pop("turning", [1] * config.num_hidden_layers), strict=False))

    def style(layer_type: str, turning: int) -> AttentionStyle:
        turns = rope.frequencies(config, layer_type, head_size) if turning else (torch.empty(0), torch.empty(0), 1.0)
        window = (config.sliding_window or 0) if layer_type == SLIDING else 0
        return AttentionStyle(*turns, scale, window, cap, sections)

    styles = {layer: style(*layer) for layer in set(layers)}
    return ModelSpec(
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        vocabulary_size=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        attention=tuple(styles[layer] for layer in layers),
        activation=_ACTIVATIONS[_activation_of(config)],
        **fields,
    )


def _activation_of(config: Any) -> str:
    return str(config.hidden_activation if config.model_type.startswith("gemma") else config.hidden_act)
