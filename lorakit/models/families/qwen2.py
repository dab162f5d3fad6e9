"""Qwen2 and Qwen2.5: biases on the queries, keys and values."""

from lorakit.models.families.base import Family
from lorakit.models.layers.block import Block
from lorakit.models.packing import Packer


class Qwen2(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attention = self.self_attention(packer, layer, index, qkv_bias=True)
        mlp = self.gated_mlp(packer, layer)
        return Block(attention, mlp)
