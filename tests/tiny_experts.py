"""The configs of tiny mixtures of experts, for `tiny.make_model`."""

# transformers' grouped products take only sizes that are multiples of 16 bytes.
_SIZES = {"num_experts_per_tok": 2, "intermediate_size": 40}
CONFIGS = {
    "qwen3_moe": _SIZES
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 5,
        "moe_intermediate_size": 24,
        "norm_topk_prob": False,
        "head_dim": 128,
    },
    "mixtral": _SIZES | {"num_local_experts": 4, "sliding_window": 24, "head_dim": 128},
    "granitemoe": _SIZES
    | {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "head_dim": 64,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "gpt_oss": _SIZES
    | {
        "num_local_experts": 4,
        "head_dim": 64,
        "sliding_window": 24,
        "swiglu_limit": 1.5,  # low enough to be reached
        "swiglu_alpha": 1.3,
        "max_position_embeddings": 131072,
    },
    "gemma4_text": _SIZES
    | {
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 24,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
    },
}
