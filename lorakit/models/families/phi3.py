"""Phi-3: projections that are stored fused, and RoPE on a part of each head."""

from lorakit.models import rope
from lorakit.models.families.base import Family, uniform_layer_types
from lorakit.models.layers.attention import FusedAttention
from lorakit.models.layers.block import Block
from lorakit.models.packing import Packer


class Phi3(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attention = self.self_attention(packer, layer, index, kind=FusedAttention)
        mlp = self.gated_mlp(packer, layer, fused=True)
        return Block(attention, mlp)

    def layer_types(self) -> list[str]:
        """transformers' layers ignore the config's layer_types."""
        return uniform_layer_types(self.config)

    def rotary_size(self, layer_type: str) -> int:
        share = rope.parameters_of(self.config, layer_type).get("partial_rotary_factor", 1)
        return int(self.attention_shape().head_size * share)
