"""Gemma 4's attention, whose heads and RoPE depend on the type of layer."""

from typing import Any

from lorakit.backends.protocol import AttentionStyle
from lorakit.models import rope
from lorakit.models.families.base import SLIDING_ATTENTION
from lorakit.models.layers.attention import AttentionShape, SelfAttention
from lorakit.models.layers.normed_values import KeysAsValuesAttention, NormedValueAttention
from lorakit.models.layers.shared_attention import SharedAttention
from lorakit.models.packing import Packed, Packer


class Gemma4Attention:
    """Builds the attention of each layer of one type, in order."""

    def __init__(self, config: Any, layer_type: str) -> None:
        own = config.per_layer_config[layer_type]
        is_sliding = layer_type == SLIDING_ATTENTION
        self._config = own
        self._shape = AttentionShape(own.hidden_size, own.num_attention_heads, own.num_key_value_heads, own.head_dim)
        self._style = AttentionStyle(
            *rope.frequencies(own, layer_type, own.head_dim),
            scale=1.0,  # the norms on queries and keys have learnt it
            window=own.sliding_window if is_sliding else 0,
            looks_ahead=is_sliding and own.use_bidirectional_attention == "vision",
        )
        self._kind = KeysAsValuesAttention if own.attention_k_eq_v and not is_sliding else NormedValueAttention
        self._latest: SelfAttention | None = None

    def own(self, packer: Packer, layer: str) -> SelfAttention:
        module = f"{layer}.self_attn"
        size = self._shape.head_size
        self._latest = self._kind(
            packer,
            module,
            self._shape,
            self._style,
            norm=self._norm(packer, f"{layer}.input_layernorm"),
            head_norms=(self._norm(packer, f"{module}.q_norm", size), self._norm(packer, f"{module}.k_norm", size)),
            value_norm=packer.plain_norm(size, self._config.rms_norm_eps),
            output_norm=self._norm(packer, f"{layer}.post_attention_layernorm"),
            qkv_bias=self._config.attention_bias,
            output_bias=self._config.attention_bias,
        )
        return self._latest

    def shared(self, packer: Packer, layer: str) -> SharedAttention:
        """It reads the keys and values of the last layer of its type that has its own."""
        assert self._latest is not None
        module = f"{layer}.self_attn"
        return SharedAttention(
            packer,
            module,
            self._latest,
            norm=self._norm(packer, f"{layer}.input_layernorm"),
            query_norm=self._norm(packer, f"{module}.q_norm", self._shape.head_size),
            output_norm=self._norm(packer, f"{layer}.post_attention_layernorm"),
            bias=self._config.attention_bias,
        )

    def _norm(self, packer: Packer, module: str, size: int | None = None) -> Packed:
        return packer.norm(module, size or self._shape.hidden_size, self._config.rms_norm_eps)


def obstacle_to_attention(config: Any) -> str | None:
    types = config.layer_types
    layers = zip(types, config.per_layer_config, strict=True)
    if len({(kind, layer.head_dim, layer.num_key_value_heads) for kind, layer in layers}) > len(set(types)):
        return "its layers of one type differ in their heads"
    if any(config.num_attention_heads % layer.num_key_value_heads for layer in config.per_layer_config):
        return "its num_attention_heads is not a multiple of each layer's num_key_value_heads"
    with_own_keys = types[: max(0, len(types) - config.num_kv_shared_layers)]
    if config.num_kv_shared_layers < 0 or set(with_own_keys) != set(types):
        return "its num_kv_shared_layers leaves a layer with no earlier one whose keys and values it could read"
    return None
