"""The few facts about a model that the decoder runs on, and the modules that follow from them."""

from dataclasses import dataclass

from lorakit.backends.protocol import ActivationName, AttentionStyle, CacheShape


@dataclass(frozen=True)
class ModelSpec:
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    norm_epsilon: float
    tied_head: bool
    attention: tuple[AttentionStyle, ...]  # for each layer
    activation: ActivationName
    input_bias: bool = False  # on queries, keys and values
    output_bias: bool = False
    mlp_bias: bool = False
    stored_fused: bool = False  # as qkv_proj and gate_up_proj
    head_norms: bool = False  # on queries and keys
    output_norms: bool = False  # on what attention and the MLP give, as well as on what they take
    norm_offset: float = 0.0  # added to each stored norm weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    quantized: bool = False
    cross_layers: tuple[int, ...] = ()  # those that attend to images instead
    input_only_tokens: int = 0  # rows that the embedding has beyond the head's

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(len(self.attention) - len(self.cross_layers), self.kv_heads, self.head_size)

    @property
    def attention_inputs(self) -> dict[str, int]:
        """Modules that read the same input, and so run as one product, with their outputs."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if self.stored_fused:
            return {"qkv_proj": queries + 2 * keys}
        return {"q_proj": queries, "k_proj": keys, "v_proj": keys}

    @property
    def mlp_inputs(self) -> dict[str, int]:
        if self.stored_fused:
            return {"gate_up_proj": 2 * self.mlp_size}
        return {"gate_proj": self.mlp_size, "up_proj": self.mlp_size}
