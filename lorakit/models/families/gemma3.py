"""The language model of Gemma 3: Gemma 2, with norms on queries and keys in place of their cap."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.models.families.gemma2 import Gemma2
from lorakit.models.layers.block import Block
from lorakit.models.packing import Packer


class Gemma3(Gemma2):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        head_norms = self.head_norms(packer, f"{layer}.self_attn")
        return Block(self.attention(packer, layer, index, head_norms), self.mlp(packer, layer))

    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        """transformers' layers ignore a cap in the config. The tokens of an image all see each other."""
        return replace(super().make_style(layer_type, uses_rope), cap=0.0, looks_ahead=True)
