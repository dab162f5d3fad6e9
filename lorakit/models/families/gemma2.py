"""Gemma 2: a norm after each layer as well as before it, and soft caps on scores and logits."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.models.decoder import DecoderParts
from lorakit.models.families.base import Family
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block
from lorakit.models.layers.mlp import GatedMlp
from lorakit.models.packing import Packed, Packer


class Gemma2(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        return Block(self.attention(packer, layer, index), self.mlp(packer, layer))

    def attention(
        self,
        packer: Packer,
        layer: str,
        index: int,
        head_norms: tuple[Packed, Packed] | None = None,
    ) -> SelfAttention:
        return SelfAttention(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
            head_norms=head_norms,
            # In other families, this is the name of the norm before the MLP.
            output_norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
        )

    def mlp(self, packer: Packer, layer: str) -> GatedMlp:
        return GatedMlp(
            packer,
            f"{layer}.mlp",
            self.mlp_shape(),
            norm=self.norm(packer, f"{layer}.pre_feedforward_layernorm"),
            output_norm=self.norm(packer, f"{layer}.post_feedforward_layernorm"),
        )

    def build(self, packer: Packer) -> DecoderParts:
        return replace(
            super().build(packer),
            embedding_scale=self.config.hidden_size**0.5,
            logit_cap=self.config.final_logit_softcapping or 0.0,
        )

    def activation_name(self) -> str:
        return str(self.config.hidden_activation)

    def norm(self, packer: Packer, module: str, size: int | None = None) -> Packed:
        """It multiplies by 1 + weight."""
        size = size or self.config.hidden_size
        return packer.norm(module, size, self.config.rms_norm_eps, offset=1.0)

    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        return replace(
            super().make_style(layer_type, uses_rope),
            scale=self.config.query_pre_attn_scalar**-0.5,
            cap=self.config.attn_logit_softcapping or 0.0,
        )
