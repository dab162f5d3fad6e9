"""Llama, and the models that share its config, such as SmolLM2."""

from lorakit.models.families.base import Family
from lorakit.models.layers.block import Block
from lorakit.models.packing import Packer
from lorakit.models.rope import FULL_ATTENTION


class Llama(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        has_bias = self.config.attention_bias
        attention = self.self_attention(packer, layer, index, qkv_bias=has_bias, output_bias=has_bias)
        mlp = self.gated_mlp(packer, layer, bias=self.config.mlp_bias)
        return Block(attention, mlp)

    def layer_types(self) -> list[str]:
        """It has no window, whatever a stray field of its config says."""
        return [FULL_ATTENTION] * int(self.config.num_hidden_layers)
