"""A layer of a CLIP or SigLIP tower, as one pass of a backend that can run it."""

from typing import Any

import torch
from torch import nn

from lorakit.backends.protocol import CacheShape, EncoderActivationName, Encoding
from lorakit.base.batch import Terms
from lorakit.models.packing import Packed, Packer

# These classes of transformers differ only in their names.
_CLASSES = ("CLIPEncoderLayer", "SiglipEncoderLayer", "Idefics3EncoderLayer", "SmolVLMEncoderLayer")
_ACTIVATIONS: dict[str, EncoderActivationName] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def is_encoder_layer(module: Any) -> bool:
    return type(module).__name__ in _CLASSES and module.mlp.config.hidden_act in _ACTIVATIONS


class EncoderLayer:
    """Attention and then an MLP, each after a layer norm. `module` is transformers' own, without weights."""

    def __init__(self, module: Any, name: str, packer: Packer) -> None:
        assert isinstance(packer.backend, Encoding)
        self._backend: Encoding = packer.backend
        attention = module.self_attn
        width = attention.embed_dim
        inner = module.mlp.fc1.out_features
        projections = {f"{name}.self_attn.{letter}_proj": width for letter in "qkv"}

        self._cache_shape = CacheShape(1, attention.num_heads, attention.head_dim)
        self._scale: float = attention.scale
        self._attention_norm = self._pack_norm(module.layer_norm1, f"{name}.layer_norm1", packer)
        self._qkv = packer.linear(projections, width, has_bias=True)
        self._output = packer.linear({f"{name}.self_attn.out_proj": width}, width, has_bias=True)
        self._mlp_norm = self._pack_norm(module.layer_norm2, f"{name}.layer_norm2", packer)
        self._up = packer.linear({f"{name}.mlp.fc1": inner}, width, has_bias=True)
        self._activation = self._backend.pack_activation(_ACTIVATIONS[module.mlp.config.hidden_act])
        self._down = packer.linear({f"{name}.mlp.fc2": width}, inner, has_bias=True)

    def forward(self, tile: torch.Tensor, terms: Terms) -> torch.Tensor:
        """[patches, width] to the same. A tile has no padding, so every patch sees every other."""
        ops, hidden = self._backend.begin_encoder(tile, terms, self._cache_shape)
        rows = ops.add_norm(hidden, None, 1.0, *self._attention_norm)
        rows = ops.linear(rows, *self._qkv)
        rows = ops.bidirectional_attention(rows, self._scale)
        rows = ops.linear(rows, *self._output)
        rows = ops.add_norm(hidden, rows, 1.0, *self._mlp_norm)
        rows = ops.linear(rows, *self._up)
        ops.activate(rows, self._activation)
        rows = ops.linear(rows, *self._down)
        return torch.from_numpy(ops.read(rows)) + torch.from_numpy(ops.read(hidden))

    def _pack_norm(self, module: nn.LayerNorm, name: str, packer: Packer) -> Packed:
        weight = packer.checkpoint.read(f"{name}.weight", *module.normalized_shape)
        bias = packer.checkpoint.read(f"{name}.bias", *module.normalized_shape)
        norm = self._backend.pack_layer_norm(weight, bias, module.eps)
        return Packed(norm, packer.vector_site(name, weight, bias))
