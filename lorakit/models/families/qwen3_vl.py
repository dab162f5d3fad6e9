"""The language model of Qwen3-VL: Qwen3, with three rotary axes in turn, and image features after its first blocks."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.models.families.qwen3 import Qwen3
from lorakit.models.layers.block import Block
from lorakit.models.layers.image_features import WithImageFeatures
from lorakit.models.packing import Packer
from lorakit.models.rope import FULL_ATTENTION

_DEFAULT_SECTIONS = (24, 20, 20)


class Qwen3VL(Qwen3):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        block = super().block(packer, layer, index)
        return Block(block.mixer, WithImageFeatures(block.feed_forward, index, self.config.hidden_size))

    def layer_types(self) -> list[str]:
        """transformers' layers ignore a window in the config."""
        return [FULL_ATTENTION] * int(self.config.num_hidden_layers)

    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        sections = self.config.rope_parameters.get("mrope_section", _DEFAULT_SECTIONS)
        return replace(super().make_style(layer_type, uses_rope), sections=tuple(sections), interleaved=True)
