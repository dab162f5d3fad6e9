"""LFM3: LFM2, with sliding windows, a gate on each head of attention, and a norm after each layer."""

from lorakit.models.families.recurrent.lfm2 import Lfm2
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Mixer
from lorakit.models.layers.gated_attention import HeadGatedAttention
from lorakit.models.layers.mlp import MlpShape
from lorakit.models.packing import Packed, Packer


class Lfm3(Lfm2):
    def attention(self, packer: Packer, module: str, index: int, norm: Packed, output_norm: Packed | None) -> Mixer:
        attention_class = HeadGatedAttention if self.config.use_attention_gate else SelfAttention
        return attention_class(
            packer,
            module,
            self.attention_shape(),
            self.style_of(index),
            norm=norm,
            head_norms=self.head_norms(packer, module),
            output_norm=output_norm,
            qkv_bias=self.config.attention_bias,
            output_bias=self.config.attention_bias,
        )

    def output_norm(self, packer: Packer, module: str) -> Packed | None:
        return self.norm(packer, module) if self.config.use_sandwich_norm else None

    def mlp_shape(self) -> MlpShape:
        return MlpShape(self.config.hidden_size, self.config.intermediate_size, "silu")
