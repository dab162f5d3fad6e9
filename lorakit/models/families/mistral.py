"""Mistral: no biases, and a window on every layer or on none."""

from lorakit.models.families.base import Family, uniform_layer_types
from lorakit.models.layers.block import Block
from lorakit.models.packing import Packer


class Mistral(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attention = self.self_attention(packer, layer, index)
        mlp = self.gated_mlp(packer, layer)
        return Block(attention, mlp)

    def layer_types(self) -> list[str]:
        """transformers' layers ignore the config's layer_types."""
        return uniform_layer_types(self.config)
