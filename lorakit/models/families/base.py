"""What a family of models defines, and the parts of a config that most families read alike."""

from abc import ABC, abstractmethod
from typing import Any

from lorakit.backends.protocol import ActivationName, AttentionStyle
from lorakit.models import rope
from lorakit.models.decoder import DecoderParts
from lorakit.models.layers.attention import AttentionShape, SelfAttention
from lorakit.models.layers.block import Block
from lorakit.models.layers.mlp import FUSED, SEPARATE, GatedMlp, MlpShape
from lorakit.models.packing import Packed, Packer
from lorakit.models.rope import FULL_ATTENTION

SLIDING_ATTENTION = "sliding_attention"

# By transformers' names.
_ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def uniform_layer_types(config: Any) -> list[str]:
    """A window on every layer if the config has one, and otherwise on none."""
    layer_type = SLIDING_ATTENTION if getattr(config, "sliding_window", None) else FULL_ATTENTION
    return [layer_type] * int(config.num_hidden_layers)


def stated_layer_types(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or uniform_layer_types(config))


class Family(ABC):
    """Builds a model from its config. A family defines `block`, and overrides what else differs."""

    final_norm = "model.norm"
    recurrent_layer_type: str | None = None  # what the config's layer_types calls its recurrent layers
    per_layer_fields: frozenset[str] = frozenset()  # those of the config that may vary from layer to layer

    def __init__(self, config: Any) -> None:
        self.config = config
        self._styles: dict[tuple[str, bool], AttentionStyle] = {}

    @abstractmethod
    def block(self, packer: Packer, layer: str, index: int) -> Block:
        """`layer` is the block's name in the checkpoint, such as "model.layers.3"."""

    def build(self, packer: Packer) -> DecoderParts:
        config = self.config
        packer.unused = self.unused_modules()
        # The largest tensors go first, while there is room for them beside their packed copies.
        embedding, head = packer.embedding_and_head(
            self.input_tokens(), config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        indices = range(config.num_hidden_layers)
        blocks = tuple(self.block(packer, f"model.layers.{index}", index) for index in indices)
        return DecoderParts(embedding, blocks, self.norm(packer, self.final_norm), head)

    def self_attention(
        self,
        packer: Packer,
        layer: str,
        index: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        kind: type[SelfAttention] = SelfAttention,
    ) -> SelfAttention:
        """Attention and the norm before it, under the names that Llama's checkpoints use."""
        return kind(
            packer,
            f"{layer}.self_attn",
            self.attention_shape(),
            self.style_of(index),
            norm=self.norm(packer, f"{layer}.input_layernorm"),
            qkv_bias=qkv_bias,
            output_bias=output_bias,
        )

    def gated_mlp(self, packer: Packer, layer: str, *, bias: bool = False, fused: bool = False) -> GatedMlp:
        """The MLP and the norm before it, under the names that Llama's checkpoints use."""
        norm = self.norm(packer, f"{layer}.post_attention_layernorm")
        return GatedMlp(
            packer, f"{layer}.mlp", self.mlp_shape(), norm=norm, bias=bias, names=FUSED if fused else SEPARATE
        )

    def obstacle(self) -> str | None:
        """Why this config cannot be built, if it cannot."""
        if self.activation_name() not in _ACTIVATIONS:
            return f"lorakit's decoder does not have the activation {self.activation_name()!r}"
        for layer_type in sorted(set(self.layer_types())):
            if layer_type == self.recurrent_layer_type:
                continue
            if layer_type not in (FULL_ATTENTION, SLIDING_ATTENTION):
                return f"lorakit's decoder has no {layer_type} layers"
            kind = rope.parameters_of(self.config, layer_type).get("rope_type")
            if kind not in rope.KINDS:
                return f"lorakit's decoder does not have the RoPE type {kind!r}"
        return None

    def layer_types(self) -> list[str]:
        return stated_layer_types(self.config)

    def is_recurrent(self, index: int) -> bool:
        return self.layer_types()[index] == self.recurrent_layer_type

    def activation_name(self) -> str:
        return str(self.config.hidden_act)

    def activation(self) -> ActivationName:
        return _ACTIVATIONS[self.activation_name()]

    def unused_modules(self) -> frozenset[str]:
        """Those that an adapter may have tensors for, though they never run."""
        return frozenset()

    def input_tokens(self) -> int:
        """The rows of the embedding."""
        return int(self.config.vocab_size)

    def norm(self, packer: Packer, module: str, size: int | None = None) -> Packed:
        return packer.norm(module, size or self.config.hidden_size, self.config.rms_norm_eps)

    def head_norms(self, packer: Packer, attention: str) -> tuple[Packed, Packed]:
        head_size = self.attention_shape().head_size
        query_norm = self.norm(packer, f"{attention}.q_norm", head_size)
        key_norm = self.norm(packer, f"{attention}.k_norm", head_size)
        return query_norm, key_norm

    def mlp_shape(self) -> MlpShape:
        return MlpShape(self.config.hidden_size, self.config.intermediate_size, self.activation())

    def attention_shape(self) -> AttentionShape:
        config = self.config
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return AttentionShape(config.hidden_size, heads, config.num_key_value_heads, head_size)

    def uses_rope(self, index: int) -> bool:
        return True

    def rotary_size(self, layer_type: str) -> int:
        """How many of a head's elements plain RoPE turns."""
        return self.attention_shape().head_size

    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        frequencies = rope.NO_ROPE
        if uses_rope:
            frequencies = rope.frequencies(self.config, layer_type, self.rotary_size(layer_type))
        window = self.config.sliding_window if layer_type == SLIDING_ATTENTION else None
        scale = self.attention_shape().head_size ** -0.5
        return AttentionStyle(*frequencies, scale=scale, window=window or 0)

    def style_of(self, index: int) -> AttentionStyle:
        """Layers of one kind get the same object, which the packer then packs once."""
        kind = (self.layer_types()[index], self.uses_rope(index))
        if kind not in self._styles:
            self._styles[kind] = self.make_style(*kind)
        return self._styles[kind]
