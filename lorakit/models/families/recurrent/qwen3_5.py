"""The language model of Qwen3.5: a gated delta net in most blocks, and gated attention in the others."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.backends.recurrence import Heads
from lorakit.models import rope
from lorakit.models.families.base import Family
from lorakit.models.layers.block import Block, FeedForward, Mixer
from lorakit.models.layers.gated_attention import QueryGatedAttention
from lorakit.models.layers.recurrent import ScanShape, delta_net
from lorakit.models.packing import Packed, Packer

_DEFAULT_SECTIONS = (11, 11, 10)


class Qwen35(Family):
    recurrent_layer_type = "linear_attention"

    def block(self, packer: Packer, layer: str, index: int) -> Block:
        return Block(self.mixer(packer, layer, index), self.feed_forward(packer, layer))

    def mixer(self, packer: Packer, layer: str, index: int) -> Mixer:
        norm = self.norm(packer, f"{layer}.input_layernorm")
        if self.is_recurrent(index):
            return delta_net(packer, f"{layer}.linear_attn", self.scan_shape(), norm=norm)
        return QueryGatedAttention(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=norm,
            head_norms=self.head_norms(packer, f"{layer}.self_attn"),
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
        )

    def feed_forward(self, packer: Packer, layer: str) -> FeedForward:
        return self.gated_mlp(packer, layer)

    def obstacle(self) -> str | None:
        return super().obstacle() or self.scan_shape().obstacle(self.activation())

    def scan_shape(self) -> ScanShape:
        config = self.config
        heads = Heads(
            config.linear_num_value_heads,
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        return ScanShape(config.hidden_size, heads, config.linear_conv_kernel_dim, config.rms_norm_eps)

    def norm(self, packer: Packer, module: str, size: int | None = None) -> Packed:
        """It multiplies by 1 + weight."""
        return packer.norm(module, size or self.config.hidden_size, self.config.rms_norm_eps, offset=1.0)

    def rotary_size(self, layer_type: str) -> int:
        share = rope.parameters_of(self.config).get("partial_rotary_factor", 1.0)
        return int(self.attention_shape().head_size * share)

    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        sections = self.config.rope_parameters.get("mrope_section", _DEFAULT_SECTIONS)
        return replace(super().make_style(layer_type, uses_rope), sections=tuple(sections), interleaved=True)
