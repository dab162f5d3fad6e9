"""Models whose files are laid out as their makers publish them, and not as transformers would save them today."""

import json

import pytest
import tiny
import tiny_recurrent
import tiny_tasks
import torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

DOCUMENT = tiny.tokens(90)
MINISTRAL_ROPE = {
    "type": "yarn",
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def test_gemma_3_states_its_layers_as_a_pattern_and_its_rope_in_older_fields(make_engine, tmp_path):
    model = tiny.make_model(tmp_path, "gemma3_text", num_hidden_layers=3, sliding_window=24, query_pre_attn_scalar=20)
    config = json.loads((model / "config.json").read_text())
    for field in ("layer_types", "rope_parameters", "_sliding_window_pattern", "tie_word_embeddings"):
        config.pop(field, None)
    config |= {
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "cache_implementation": "hybrid",
    }
    (model / "config.json").write_text(json.dumps(config))
    assert tiny.oracle(model).config.layer_types[1] == "full_attention"
    tiny.assert_equals_peft(make_engine(model).generate(DOCUMENT, **tiny.SCORED), model)


@pytest.mark.filterwarnings("ignore:.*names the full model")
def test_ministral_3_has_fp8_weights_with_one_scale_each(make_engine, tmp_path):
    config = {"rope_parameters": MINISTRAL_ROPE, "tie_word_embeddings": True, "head_dim": 128}
    narrow, wide = (tiny.make_model(tmp_path / name, "ministral3", **config) for name in ("narrow", "wide"))
    scale = torch.tensor(2**-9, dtype=torch.bfloat16)

    def codes(tensors):
        return {key: (each / scale).to(torch.float8_e4m3fn) for key, each in tensors.items() if "_proj." in key}

    def quantized(tensors):
        scales = [key + "_scale_inv" for key in codes(tensors)]
        scales += [key.replace("weight", "activation_scale") for key in codes(tensors)]
        return tensors | codes(tensors) | {key: scale.clone() for key in scales}

    def widened(tensors):
        return tensors | {key: each.float() * scale for key, each in codes(tensors).items()}

    tiny.edit_tensors(narrow / "model.safetensors", quantized)
    tiny.edit_tensors(wide / "model.safetensors", widened)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    tiny.edit_json(narrow / "config.json", quantization_config=settings | {"modules_to_not_convert": ["lm_head"]})
    adapter = tiny.make_adapter(wide, tmp_path / "adapter")
    done = make_engine(narrow, dtype="float32", adapters={"a": adapter}).generate(DOCUMENT, adapter="a", **tiny.SCORED)
    tiny.assert_equals_peft(done, wide, adapter)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        tiny_recurrent.CASES["lfm2"],
        ("gemma4_text", {"layer_types": ["full_attention"], "global_head_dim": 12, "vocab_size_per_layer_input": 300}),
    ],
)
def test_a_decoder_that_is_saved_without_its_head_embeds(make_engine, tmp_path, model_type, config):
    """These have modules beside the usual embedding, layers and norm."""
    whole = tiny.make_model(tmp_path / "whole", model_type, num_hidden_layers=len(config["layer_types"]), **config)
    decoder = tiny_tasks.embedding_oracle(whole)
    decoder.save_pretrained(tmp_path / "bare")
    tiny.make_tokenizer().save_pretrained(tmp_path / "bare")
    tiny_tasks.write_pooling(tmp_path / "bare", "Normalize", pooling_mode="mean")
    found = make_engine(tmp_path / "bare").embed([DOCUMENT])
    tiny_tasks.assert_close(found, tiny_tasks.pooled(decoder, [DOCUMENT], "mean"))
