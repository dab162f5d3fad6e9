"""The language model of Llama 3.2 Vision, in which some blocks attend to images."""

from lorakit.models.families.base import Family
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block
from lorakit.models.layers.cross_attention import AfterImages, CrossAttention
from lorakit.models.layers.mlp import GatedMlp
from lorakit.models.packing import Packer

# The embedding has these rows beyond the head's. The image token is the first of them.
_INPUT_ONLY_TOKENS = 8


class Mllama(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        shape = self.attention_shape()
        norm = self.norm(packer, f"{layer}.input_layernorm")
        mlp_norm = self.norm(packer, f"{layer}.post_attention_layernorm")
        mlp = GatedMlp(packer, f"{layer}.mlp", self.mlp_shape(), norm=mlp_norm)
        if index not in self.config.cross_attention_layers:
            style = self.style_of(index)
            return Block(SelfAttention(packer, f"{layer}.self_attn", shape, style, norm=norm), mlp)
        attention = CrossAttention(
            packer,
            f"{layer}.cross_attn",
            shape,
            norm=norm,
            query_norm=self.norm(packer, f"{layer}.cross_attn.q_norm", shape.head_size),
            gate=_read_gate(packer, f"{layer}.cross_attn_attn_gate"),
        )
        mlp_gate = _read_gate(packer, f"{layer}.cross_attn_mlp_gate")
        return Block(attention, AfterImages(mlp, mlp_gate))

    def input_tokens(self) -> int:
        return super().input_tokens() + _INPUT_ONLY_TOKENS


def _read_gate(packer: Packer, name: str) -> float:
    return float(packer.checkpoint.read(name, 1).float().tanh())
