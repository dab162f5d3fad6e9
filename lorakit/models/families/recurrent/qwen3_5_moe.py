"""Qwen3.5 with a mixture of experts in every block, beside a shared expert that has a gate of its own."""

from lorakit.backends.protocol import ExpertsStyle
from lorakit.models.experts import ExpertNames, ExpertsShape
from lorakit.models.families.recurrent.qwen3_5 import Qwen35
from lorakit.models.layers.block import FeedForward
from lorakit.models.layers.mixture import Mixture, SharedExpert
from lorakit.models.packing import Packer


class Qwen35Moe(Qwen35):
    def feed_forward(self, packer: Packer, layer: str) -> FeedForward:
        config = self.config
        return Mixture(
            packer,
            ExpertNames(f"{layer}.mlp.gate", f"{layer}.mlp.experts"),
            ExpertsShape(config.num_experts, config.hidden_size, config.moe_intermediate_size),
            ExpertsStyle(config.num_experts_per_tok, self.activation()),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
            shared=self.shared_expert(packer, f"{layer}.mlp.shared_expert"),
        )

    def shared_expert(self, packer: Packer, module: str) -> SharedExpert:
        hidden = self.config.hidden_size
        inner = self.config.shared_expert_intermediate_size
        return SharedExpert(
            gate_up=packer.linear({f"{module}.gate_proj": inner, f"{module}.up_proj": inner}, hidden),
            activation=packer.activation(self.activation()),
            down=packer.linear({f"{module}.down_proj": hidden}, inner),
            gate=packer.linear({f"{module}_gate": 1}, hidden),
        )
