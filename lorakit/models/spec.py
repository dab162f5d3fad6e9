"""From a transformers config to the few facts that the decoder runs on."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorakit.errors import ModelError
from lorakit.kernels.backend import CacheShape
from lorakit.lora.base import Target

# The others change their frequencies with the length of the sequence.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Projection:
    """Modules that read the same input, and so run as one matrix product."""

    site: int
    inputs: int
    modules: dict[str, int]  # transformers' name, and the number of outputs
    bias: bool


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    context_length: int
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope_frequencies: torch.Tensor
    rope_amplitude: float

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.layers, self.kv_heads, self.head_size)

    def projections(self, layer: int) -> list[Projection]:
        """Queries with keys and values; attention's output; gate with up; down."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        groups = [
            ("self_attn", hidden, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.attention_bias),
            ("self_attn", queries, {"o_proj": hidden}, self.attention_bias),
            ("mlp", hidden, {"gate_proj": self.mlp_size, "up_proj": self.mlp_size}, self.mlp_bias),
            ("mlp", self.mlp_size, {"down_proj": hidden}, self.mlp_bias),
        ]
        return [
            Projection(
                site=len(groups) * layer + index,
                inputs=inputs,
                modules={f"model.layers.{layer}.{part}.{name}": outputs for name, outputs in modules.items()},
                bias=bias,
            )
            for index, (part, inputs, modules, bias) in enumerate(groups)
        ]

    def targets(self) -> dict[str, Target]:
        targets = {}
        for layer in range(self.layers):
            for projection in self.projections(layer):
                first_output = 0
                for module, outputs in projection.modules.items():
                    targets[module] = Target(projection.site, first_output, outputs, projection.inputs)
                    first_output += outputs
        return targets


def spec_from_config(config: Any) -> ModelSpec:
    _refuse_other_mathematics(config)
    frequencies, amplitude = _rope(config)
    if 2 * len(frequencies) != config.head_dim:
        raise ModelError("partial_rotary_factor is not supported, and neither is an odd head_dim.")
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        vocabulary_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_head=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_amplitude=amplitude,
    )


def _refuse_other_mathematics(config: Any) -> None:
    if config.model_type != "llama":
        raise ModelError(f"its model_type is {config.model_type!r}, and only 'llama' is supported.")
    if getattr(config, "quantization_config", None):
        raise ModelError("it is quantised (quantization_config), which is not supported. Use the full model.")
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"hidden_act={config.hidden_act!r} is not supported.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ModelError("num_attention_heads is not a multiple of num_key_value_heads.")


def _rope(config: Any) -> tuple[torch.Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind not in _FIXED_ROPES:
        raise ModelError(f"rope_type={kind!r} is not supported. These are: {', '.join(_FIXED_ROPES)}.")
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](config)
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
