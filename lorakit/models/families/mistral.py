"""Mistral: no biases, and a window on every layer or on none."""

from lorakit.models.families.base import Family, uniform_layer_types
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block
from lorakit.models.layers.mlp import GatedMlp
from lorakit.models.packing import Packer


class Mistral(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attention = SelfAttention(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
        )
        mlp = GatedMlp(
            packer,
            f"{layer}.mlp",
            self.mlp_shape(),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
        )
        return Block(attention, mlp)

    def layer_types(self) -> list[str]:
        """transformers' layers ignore the config's layer_types."""
        return uniform_layer_types(self.config)
