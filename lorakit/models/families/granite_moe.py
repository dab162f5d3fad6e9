"""Granite MoE: Granite, with a mixture of experts in every block."""

from lorakit.backends.protocol import ExpertsStyle
from lorakit.models.experts import ExpertNames, ExpertsShape
from lorakit.models.families.granite import Granite
from lorakit.models.layers.block import Block
from lorakit.models.layers.mixture import Mixture, SharedExpert
from lorakit.models.packing import Packer

_RENAMINGS = (
    (r"experts\.gate_up_proj$", "input_linear.weight"),
    (r"experts\.down_proj$", "output_linear.weight"),
    (r"router$", "router.layer"),
)


class GraniteMoe(Granite):
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        has_bias = self.config.attention_bias
        attention = self.self_attention(packer, layer, index, qkv_bias=has_bias, output_bias=has_bias)
        return Block(attention, self.mixture(packer, layer))

    def mixture(self, packer: Packer, layer: str, shared: SharedExpert | None = None) -> Mixture:
        config = self.config
        module = f"{layer}.block_sparse_moe"
        return Mixture(
            packer,
            ExpertNames(f"{module}.router", f"{module}.experts", _RENAMINGS),
            ExpertsShape(config.num_local_experts, config.hidden_size, config.intermediate_size),
            ExpertsStyle(config.num_experts_per_tok, self.activation()),
            norm=self.norm(packer, f"{layer}.post_attention_layernorm"),
            shared=shared,
        )
