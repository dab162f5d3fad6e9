"""The language model of Gemma 4. Its full layers have larger heads than those with a window.

The small models have an embedding for each block, and their last blocks read the keys and values of earlier ones.
"""

from dataclasses import replace
from typing import Any

from lorakit.models.decoder import DecoderParts
from lorakit.models.families.base import Family
from lorakit.models.families.gemma4_attention import Gemma4Attention, obstacle_to_attention
from lorakit.models.families.gemma4_mixture import Gemma4Mixture
from lorakit.models.layers.block import Block, FeedForward, ThenScaled
from lorakit.models.layers.layer_inputs import LayerEmbedding, LayerInputShape, WithLayerInput
from lorakit.models.layers.mlp import GatedMlp, MlpShape
from lorakit.models.packing import Packer


class Gemma4(Family):
    per_layer_fields = frozenset({"head_dim", "num_key_value_heads"})

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
        input_size = getattr(config, "hidden_size_per_layer_input", 0)
        self._inputs = LayerInputShape(config.hidden_size, config.num_hidden_layers, input_size)
        self._attentions: dict[str, Gemma4Attention] = {}  # by type of layer

    def build(self, packer: Packer) -> DecoderParts:
        config = self.config
        layer_embedding = None
        if self._inputs.size:  # first, since its table is the largest tensor of all
            norm = self.norm(packer, "model.per_layer_projection_norm", self._inputs.size)
            layer_embedding = LayerEmbedding(packer, self._inputs, config.vocab_size, norm=norm)
        self._attentions = {kind: Gemma4Attention(config, kind) for kind in set(self.layer_types())}
        return replace(
            super().build(packer),
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping or 0.0,
            layer_embedding=layer_embedding,
            last_writer=self._first_sharing - 1,
        )

    def block(self, packer: Packer, layer: str, index: int) -> Block:
        attentions = self._attentions[self.layer_types()[index]]
        shares = index >= self._first_sharing
        attention = attentions.shared(packer, layer) if shares else attentions.own(packer, layer)
        shape = self.mlp_shape()
        if shares and self.config.use_double_wide_mlp:
            shape = replace(shape, intermediate_size=2 * shape.intermediate_size)
        feed_forward = self.feed_forward(packer, layer, shape)
        if self._inputs.size:
            norm = self.norm(packer, f"{layer}.post_per_layer_input_norm")
            feed_forward = WithLayerInput(
                feed_forward, packer, layer, index, self._inputs, activation=shape.activation, output_norm=norm
            )
        scalar = float(packer.checkpoint.read(f"{layer}.layer_scalar", 1))
        return Block(attention, ThenScaled(feed_forward, scalar))

    def feed_forward(self, packer: Packer, layer: str, shape: MlpShape) -> FeedForward:
        norm = self.norm(packer, f"{layer}.pre_feedforward_layernorm")
        output_norm = self.norm(packer, f"{layer}.post_feedforward_layernorm")
        if not getattr(self.config, "enable_moe_block", False):
            return GatedMlp(packer, f"{layer}.mlp", shape, norm=norm, output_norm=output_norm)
        dense_norm = self.norm(packer, f"{layer}.post_feedforward_layernorm_1")
        dense = GatedMlp(packer, f"{layer}.mlp", shape, norm=norm, output_norm=dense_norm)
        return Gemma4Mixture(packer, layer, self.config, shape.activation, dense, sum_norm=output_norm)

    def unused_modules(self) -> frozenset[str]:
        """The layers that share keys and values have no use for these."""
        layers = range(self._first_sharing, self.config.num_hidden_layers)
        names = ("k_proj", "v_proj", "k_norm")
        return frozenset(f"model.layers.{index}.self_attn.{name}" for index in layers for name in names)

    def activation_name(self) -> str:
        return str(self.config.hidden_activation)

    def obstacle(self) -> str | None:
        config = self.config
        if self._inputs.size and config.vocab_size_per_layer_input != config.vocab_size:
            return "its embeddings for each layer are for another vocabulary than its own"
        return obstacle_to_attention(config) or super().obstacle()
