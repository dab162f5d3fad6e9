"""Qwen3: a norm on each head of the queries and the keys."""

from lorakit.models.families.base import Family
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block, FeedForward
from lorakit.models.packing import Packer


class Qwen3(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attention = SelfAttention(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
            head_norms=self.head_norms(packer, f"{layer}.self_attn"),
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
        )
        return Block(attention, self.feed_forward(packer, layer, index))

    def feed_forward(self, packer: Packer, layer: str, index: int) -> FeedForward:
        return self.gated_mlp(packer, layer)
