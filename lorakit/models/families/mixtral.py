"""Mixtral: Mistral's attention, and a mixture of experts in every block."""

from lorakit.backends.protocol import ExpertsStyle
from lorakit.models.experts import NUMBERED_LEAVES, ExpertNames, ExpertsShape
from lorakit.models.families.mistral import Mistral
from lorakit.models.layers.block import Block
from lorakit.models.layers.mixture import Mixture
from lorakit.models.packing import Packer

_RENAMINGS = ((r"\.mlp\.", ".block_sparse_moe."), *NUMBERED_LEAVES)


class Mixtral(Mistral):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        config = self.config
        attention = self.self_attention(packer, layer, index)
        mixture = Mixture(
            packer,
            ExpertNames(f"{layer}.mlp.gate", f"{layer}.mlp.experts", _RENAMINGS),
            ExpertsShape(config.num_local_experts, config.hidden_size, config.intermediate_size),
            ExpertsStyle(config.num_experts_per_tok, self.activation()),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
        )
        return Block(attention, mixture)
