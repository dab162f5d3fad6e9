"""Tiny random models with recurrent layers."""

import tiny
import torch

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 35,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "shared_intermediate_size": 53,
    "num_local_experts": 0,
}
_MAMBA = _GRANITE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 10,
    "mamba_chunk_size": 32,
}
# By a name for the case: the model's type and its config.
CASES = {
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 7, "conv_bias": True}),
    "lfm2_moe": (
        "lfm2_moe",
        {
            "layer_types": ["conv", "full_attention", "conv"],
            "num_dense_layers": 1,
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "routed_scaling_factor": 1.5,
        },
    ),
    "lfm3": ("lfm3", {"layer_types": ["conv", "sliding_attention", "full_attention"], "sliding_window": 24}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA_NET
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "shared_expert_intermediate_size": 37,
        },
    ),
    "granite_h": ("granitemoehybrid", _MAMBA | {"mamba_proj_bias": True}),
    "granite_h_moe": ("granitemoehybrid", _MAMBA | {"num_local_experts": 4, "intermediate_size": 24}),
    "granite_attention": (
        "granitemoehybrid",
        _GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4},
    ),
}
# Every linear module of these models' blocks.
PROJECTIONS = [
    *tiny.PROJECTIONS,
    *("w1", "w2", "w3", "g_proj", "in_proj", "out_proj", "input_linear", "output_linear", "shared_expert_gate"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"),
]


def make_model(folder, case, **changes):
    model_type, config = CASES[case]
    config = config | changes
    tiny.make_model(folder, model_type, num_hidden_layers=len(config["layer_types"]), **config)
    tiny.edit_tensors(folder / "model.safetensors", as_if_trained)
    return folder


def as_if_trained(tensors):
    """As transformers starts them, most heads forget within a token, which would hide a lost state."""
    for key, tensor in tensors.items():
        if key.endswith("A_log"):
            tensors[key] = torch.linspace(-7, 0, len(tensor)).to(tensor.dtype)
        if key.endswith("expert_bias"):  # which starts as zeros
            tensors[key] = torch.linspace(-0.2, 0.2, len(tensor))
    return tensors
