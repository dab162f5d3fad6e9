"""LFM2 with a mixture of experts in all but its first blocks."""

import torch

from lorakit.backends.protocol import ExpertsStyle
from lorakit.models.experts import NUMBERED_LEAVES, ExpertNames, ExpertsShape
from lorakit.models.families.recurrent.lfm2 import Lfm2
from lorakit.models.layers.block import FeedForward
from lorakit.models.layers.mixture import Mixture
from lorakit.models.layers.mlp import MlpShape
from lorakit.models.packing import Packer


class Lfm2Moe(Lfm2):
    def feed_forward(self, packer: Packer, layer: str, index: int) -> FeedForward:
        config = self.config
        if index < config.num_dense_layers:
            return super().feed_forward(packer, layer, index)
        module = f"{layer}.feed_forward"
        return Mixture(
            packer,
            ExpertNames(f"{module}.gate", f"{module}.experts", NUMBERED_LEAVES),
            ExpertsShape(config.num_experts, config.hidden_size, config.moe_intermediate_size),
            self.experts_style(packer, module),
            norm=self.norm(packer, f"{layer}.ffn_norm"),
        )

    def experts_style(self, packer: Packer, module: str) -> ExpertsStyle:
        config = self.config
        choice_bias = None
        if config.use_expert_bias:
            choice_bias = packer.checkpoint.read(f"{module}.expert_bias", config.num_experts)
        return ExpertsStyle(
            config.num_experts_per_tok,
            "silu",
            scoring="sigmoid",
            normalizes=config.norm_topk_prob,
            choice_bias=choice_bias,
            scales=torch.full((config.num_experts,), float(config.routed_scaling_factor), device="cpu"),
        )

    def mlp_shape(self) -> MlpShape:
        return MlpShape(self.config.hidden_size, self.config.intermediate_size, "silu")
