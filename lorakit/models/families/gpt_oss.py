"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from lorakit.backends.protocol import ExpertsStyle
from lorakit.models.experts import ExpertNames, ExpertsShape
from lorakit.models.families.base import Family
from lorakit.models.layers.attention import SelfAttention
from lorakit.models.layers.block import Block
from lorakit.models.layers.mixture import Mixture
from lorakit.models.packing import Packer


class GptOss(Family):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        config = self.config
        attention = SelfAttention(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            sinks=packer.checkpoint.read(f"{layer}.self_attn.sinks", config.num_attention_heads),
        )
        sizes = (config.num_local_experts, config.hidden_size, config.intermediate_size)
        clamp = (config.swiglu_limit, config.swiglu_alpha)
        mixture = Mixture(
            packer,
            ExpertNames(f"{layer}.mlp.router", f"{layer}.mlp.experts"),
            ExpertsShape(*sizes, has_bias=True, is_transposed=True),
            ExpertsStyle(config.num_experts_per_tok, "silu", is_interleaved=True, clamp=clamp),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
        )
        return Block(attention, mixture)

    def activation_name(self) -> str:
        """transformers' layers ignore the config's."""
        return "silu"
