"""Llama, and the models that share its config, such as SmolLM2."""

from lorakit.models.families.base import Family
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block
from lorakit.models.layers.mlp import GatedMlp
from lorakit.models.packing import Packer
from lorakit.models.rope import FULL_ATTENTION


class Llama(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attention = SelfAttention(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
        )
        mlp = GatedMlp(
            packer,
            f"{layer}.mlp",
            self.mlp_shape(),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
            bias=self.config.mlp_bias,
        )
        return Block(attention, mlp)

    def layer_types(self) -> list[str]:
        """It has no window, whatever a stray field of its config says."""
        return [FULL_ATTENTION] * int(self.config.num_hidden_layers)
