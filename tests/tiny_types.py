"""A tiny random model of any causal `model_type`, made by shrinking the default config of that type."""

import dataclasses

import tiny
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
CONTEXT = 128
MOST_PARAMETERS = 3_000_000

# Configs have many names for the same size. Windows, chunks and budgets are shorter than the tests' prompts.
_NAMES_BY_SIZE = {
    tiny.VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    CONTEXT: """max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length
        original_max_position_embeddings""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size attention_hidden_size lru_width
        word_embed_proj_dim input_embedding_size output_embedding_size out_hidden_size backbone_hidden_size
        hidden_size_global adapter_out_dim adapter_in_dim projector_input_dim projector_output_dim ple_embed_dim
        output_channels vision_output_dim adapter_input_size ext_pw_out_channel
        depthwise_separable_out_channel nemo_conv_channels""",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff d_inner dff dim_ff ffn_hidden_size mlp_dim
        feed_forward_size dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp
        mlp_only_intermediate_size""",
    32: """global_head_dim base_channels codebook_size index_pool_size ngram_vocab_size_base
        encoder_hash_byte_group_vocab pronunciation_vocab_size shape_vocab_size audio_vocab_size""",
    24: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank rel_extent""",
    20: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size keep_window_size
        local_attention local_attention_window_len index_topk floor_scale log_scaling_n_floor""",
    16: """head_dim d_head d_kv dim_head kv_channels kv_lora_rank qk_head_dim swa_head_dim index_head_dim
        indexer_head_dim indexer_budget linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim o_lora_rank router_hidden_size hidden_size_per_layer_input chunk_size mamba_chunk_size
        pronunciation_embed_dim shape_embed_dim prompt_mid_dim num_position_embeddings block_multiple_of
        ffn_round_up_to_multiple_of codebook_dim query_pre_attn_scalar""",
    8: """qk_nope_head_dim qk_rope_head_dim v_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_dt_rank
        time_step_rank mamba_n_heads mamba_num_heads adapter_rank laurel_rank hc_lowrank loop_gate_rank
        index_block_size index_num_local_tokens make_ngram_vocab_size_divisible_by""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads num_kv_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads index_num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts index_compression""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk
        zero_expert_num o_groups n_mamba_heads index_topk_blocks index_num_sink_tokens heads_per_ngram
        split_ngram_parts hc_sinkhorn_iters encoder_layers num_encoder_layers num_blocks""",
    1: "n_group n_groups topk_group depth conf_num_hidden_layers num_global_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# With few heads, a sparse attention's indexer gives many tokens a score of exactly zero. Which of those it keeps
# then depends on the length of the text, in transformers itself, so that there would be no right answer.
_INDEXER_HEADS = 32
_SIZES |= {"index_n_heads": _INDEXER_HEADS, "indexer_n_heads": _INDEXER_HEADS}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers")
_COMMON = {
    "bos_token_id": 0,
    "eos_token_id": tiny.END,
    "initializer_range": 0.15,
    "init_std": 0.15,
    "is_decoder": True,
    "is_encoder_decoder": False,
    "first_k_dense_replace": 1,
}
# Some configs leave these unset, though their model needs them.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_LATENT_ATTENTION = {"num_key_value_heads": 4, "head_dim": 8}

# What the rules above get wrong. A composite type has the entry of its language model too.
_MAMBA_THEN_ATTENTION = {"layer_types": ["linear_attention", "full_attention"]}
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False, "encoder_hash_byte_group_size": [3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "doge": {"keep_window_size": CONTEXT},  # a token that comes twice ties with itself, as above
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1),
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "emu3": {"vocabulary_map": {"<image>": 299, "<|extra_200|>": 298}},
    "emu3_vqgan": {"hidden_size": 32, "channel_multiplier": [1], "attn_resolutions": [], "num_res_blocks": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA_THEN_ATTENTION,
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_num_heads": 2,
        "mlp_only_layers": [0],
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {
        "num_hidden_layers": 2,
        "layer_types": ["chunked_attention", "full_attention"],
        "no_rope_layers": [1, 0],
        "moe_layers": [1],
    },
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "qwen4_exp_text": {
        "indexer_n_heads": _INDEXER_HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "attention_head_size": 16,
        "local_attn_chunk_length": 16,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 1, "num_blocks": 2},
    "xlm": {"causal": True, "pad_index": tiny.END, "pad_token_id": tiny.END},  # it counts padding to find the end
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def make_config(model_type, **changes):
    return _shrink(CONFIG_MAPPING[model_type](), changes)


def make_model(folder, model_type, dtype=torch.float32, **changes):
    config = make_config(model_type, **changes)
    model_class = _model_class(config)
    with torch.device("meta"):
        count = model_class.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"it would still have {count:,} parameters")
    torch.manual_seed(0)
    model = model_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            # Norms, biases and gates start at values that would hide a mistake.
            if parameter.ndim < 2 or parameter.std() < 0.05:
                parameter.add_(0.15 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def load_model(folder):
    return _model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, attn_implementation="eager").eval()


def _model_class(config):
    """The causal class of two types saves a config that it cannot load again."""
    is_causal = config.model_type in MODEL_TYPES and config.model_type not in ("emu3", "mllama")
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def _shrink(default, changes):
    values = {field.name: _value_of(default, field.name) for field in dataclasses.fields(default) if field.init}
    fields = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrink(value, {})
        elif name in _COMMON:
            fields[name] = _COMMON[name]
        elif name in _NEEDED or (name in _SIZES and type(value) is int and value > 0):
            fields[name] = _SIZES[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= tiny.VOCABULARY:
            fields[name] = tiny.VOCABULARY - 1
    if values.get("kv_lora_rank"):
        fields |= {name: size for name, size in _LATENT_ATTENTION.items() if name in values}
    fields |= _fewer_layers(values)
    return type(default)(**fields | _EXCEPTIONS.get(default.model_type, {}) | changes)


def _value_of(config, name):
    """getattr would refuse a field that differs between layers."""
    return vars(config).get(config.attribute_map.get(name, name))


def _fewer_layers(values):
    """Keeps the first layer of each kind, and at least two."""
    depth_name = next((name for name in _DEPTHS if values.get(name)), None)
    if depth_name is None:
        return {}
    depth = values[depth_name]
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) == 1:
        kept *= 2
    return {depth_name: len(kept)} | {name: [value[layer] for layer in kept] for name, value in lists.items()}
