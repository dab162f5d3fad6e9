"""Qwen3 MoE: Qwen3's attention, and a mixture of experts in most blocks or in all."""

from lorakit.backends.protocol import ExpertsStyle
from lorakit.models.experts import ExpertNames, ExpertsShape
from lorakit.models.families.base import uniform_layer_types
from lorakit.models.families.qwen3 import Qwen3
from lorakit.models.layers.block import FeedForward
from lorakit.models.layers.mixture import Mixture
from lorakit.models.packing import Packer


class Qwen3Moe(Qwen3):
    def feed_forward(self, packer: Packer, layer: str, index: int) -> FeedForward:
        config = self.config
        is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
        if not is_sparse or index in config.mlp_only_layers:
            return self.gated_mlp(packer, layer)
        return Mixture(
            packer,
            ExpertNames(f"{layer}.mlp.gate", f"{layer}.mlp.experts"),
            self.experts_shape(),
            ExpertsStyle(config.num_experts_per_tok, self.activation(), normalizes=self.normalizes()),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
        )

    def experts_shape(self) -> ExpertsShape:
        config = self.config
        return ExpertsShape(config.num_experts, config.hidden_size, config.moe_intermediate_size)

    def normalizes(self) -> bool:
        """Whether the weights of a row's experts add up to 1."""
        return bool(self.config.norm_topk_prob)

    def layer_types(self) -> list[str]:
        """transformers' layers ignore the config's layer_types."""
        return uniform_layer_types(self.config)
