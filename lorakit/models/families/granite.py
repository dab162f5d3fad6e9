"""Granite: Llama's blocks, with multipliers in four places."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.models.decoder import DecoderParts
from lorakit.models.families.llama import Llama
from lorakit.models.packing import Packer


class Granite(Llama):
    def build(self, packer: Packer) -> DecoderParts:
        return replace(
            super().build(packer),
            embedding_scale=self.config.embedding_multiplier,
            residual_scale=self.config.residual_multiplier,
            logit_scale=1 / self.config.logits_scaling,
        )

    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        style = super().make_style(layer_type, uses_rope)
        return replace(style, scale=self.config.attention_multiplier)
