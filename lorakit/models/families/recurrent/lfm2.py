"""LFM2: a gated short convolution in the place of attention, in most blocks."""

from lorakit.models.families.base import Family
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block, FeedForward, Mixer
from lorakit.models.layers.mlp import GatedMlp, MlpNames, MlpShape
from lorakit.models.layers.recurrent import short_convolution
from lorakit.models.packing import Packed, Packer

_MLP_NAMES = MlpNames(("w1", "w3"), "w2")


class Lfm2(Family):
    recurrent_layer_type = "conv"
    final_norm = "model.embedding_norm"

    def block(self, packer: Packer, layer: str, index: int) -> Block:
        return Block(self.mixer(packer, layer, index), self.feed_forward(packer, layer, index))

    def feed_forward(self, packer: Packer, layer: str, index: int) -> FeedForward:
        return GatedMlp(
            packer,
            f"{layer}.feed_forward",
            self.mlp_shape(),
            norm=self.norm(packer, f"{layer}.ffn_norm"),
            output_norm=self.output_norm(packer, f"{layer}.post_ffn_norm"),
            names=_MLP_NAMES,
        )

    def mixer(self, packer: Packer, layer: str, index: int) -> Mixer:
        config = self.config
        norm = self.norm(packer, f"{layer}.operator_norm")
        output_norm = self.output_norm(packer, f"{layer}.post_operator_norm")
        if not self.is_recurrent(index):
            return self.attention(packer, f"{layer}.self_attn", index, norm, output_norm)
        return short_convolution(
            packer,
            f"{layer}.conv",
            config.hidden_size,
            config.conv_L_cache,
            norm=norm,
            output_norm=output_norm,
            bias=config.conv_bias,
        )

    def attention(self, packer: Packer, module: str, index: int, norm: Packed, output_norm: Packed | None) -> Mixer:
        shape = self.attention_shape()
        query_norm = self.norm(packer, f"{module}.q_layernorm", shape.head_size)
        key_norm = self.norm(packer, f"{module}.k_layernorm", shape.head_size)
        return SelfAttention(
            packer,
            module,
            shape,
            self.style_of(index),
            norm=norm,
            head_norms=(query_norm, key_norm),
            output_norm=output_norm,
            output_name="out_proj",
        )

    def output_norm(self, packer: Packer, module: str) -> Packed | None:
        """Only LFM3 has norms after its layers."""
        return None

    def norm(self, packer: Packer, module: str, size: int | None = None) -> Packed:
        return packer.norm(module, size or self.config.hidden_size, self.config.norm_eps)

    def activation_name(self) -> str:
        return "silu"

    def mlp_shape(self) -> MlpShape:
        config = self.config
        size = config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if config.block_ffn_dim_multiplier is not None:
                size = int(config.block_ffn_dim_multiplier * size)
                size += -size % config.block_multiple_of
        return MlpShape(config.hidden_size, size, "silu")
