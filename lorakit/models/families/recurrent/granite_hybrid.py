"""Granite 4: Mamba-2 or attention, and then a shared feed-forward layer, with or without experts beside it."""

import math

from lorakit.backends.recurrence import Heads
from lorakit.models.families.granite_moe import GraniteMoe
from lorakit.models.layers.block import Block, FeedForward, Mixer
from lorakit.models.layers.mixture import SharedExpert
from lorakit.models.layers.mlp import GatedMlp, MlpNames, MlpShape
from lorakit.models.layers.recurrent import ScanShape, mamba2
from lorakit.models.packing import Packer

_MLP_NAMES = MlpNames(("input_linear",), "output_linear")


class GraniteHybrid(GraniteMoe):
    recurrent_layer_type = "linear_attention"

    def block(self, packer: Packer, layer: str, index: int) -> Block:
        return Block(self.mixer(packer, layer, index), self.feed_forward(packer, layer))

    def mixer(self, packer: Packer, layer: str, index: int) -> Mixer:
        config = self.config
        if not self.is_recurrent(index):
            has_bias = config.attention_bias
            return self.self_attention(packer, layer, index, qkv_bias=has_bias, output_bias=has_bias)
        return mamba2(
            packer,
            f"{layer}.mamba",
            self.scan_shape(),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
            step_limits=config.time_step_limit or (0.0, math.inf),
            bias=config.mamba_proj_bias,
            convolution_bias=config.mamba_conv_bias,
        )

    def feed_forward(self, packer: Packer, layer: str) -> FeedForward:
        module = f"{layer}.shared_mlp"
        hidden = self.config.hidden_size
        inner = self.config.shared_intermediate_size
        if not self.config.num_local_experts:
            norm = self.norm(packer, f"{layer}.post_attention_layernorm")
            return GatedMlp(packer, module, MlpShape(hidden, inner, self.activation()), norm=norm, names=_MLP_NAMES)
        shared = SharedExpert(
            gate_up=packer.linear({f"{module}.input_linear": 2 * inner}, hidden),
            activation=packer.activation(self.activation()),
            down=packer.linear({f"{module}.output_linear": hidden}, inner),
        )
        return self.mixture(packer, layer, shared)

    def obstacle(self) -> str | None:
        return super().obstacle() or self.scan_shape().obstacle(self.activation())

    def scan_shape(self) -> ScanShape:
        config = self.config
        heads = Heads(config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head)
        return ScanShape(config.hidden_size, heads, config.mamba_d_conv, config.rms_norm_eps)

    def layer_types(self) -> list[str]:
        return list(self.config.layer_types)

    def uses_rope(self, index: int) -> bool:
        return bool(self.config.position_embedding_type == "rope")
