"""= PEFT: float32 log-probabilities within 1e-3, in the prompt too, and clearly unlike the base's."""

import shutil

import pytest
import tiny
import torch

from lorakit import Engine, LorakitError, Request

ROPE = {"rope_theta": 500.0, "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one key head": {"num_key_value_heads": 1},
    "no groups, wide heads": {"num_key_value_heads": 6, "head_dim": 40},
    "sharded": {"shard": "100KB"},
    "float16 files": {"dtype": torch.float16},
    "bfloat16 files": {"dtype": torch.bfloat16},
    "linear rope": {"rope_parameters": {"rope_type": "linear", **ROPE}},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", **ROPE, **ORIGINAL, **LLAMA3}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", **ROPE, **ORIGINAL}, "max_position_embeddings": 128},
}


def test_a_mixed_batch_equals_peft_row_by_row(make_engine, model, adapters, backend):
    engine = make_engine(backend=backend, max_batch_tokens=50)
    names = ["wide", None, "plain", "narrow", "wide", None]
    requests = [Request(tiny.tokens(5 + 13 * index, index), adapter=name) for index, name in enumerate(names)]
    for name, completion in zip(names, engine.generate(requests, **tiny.SCORED), strict=True):
        assert completion.adapter == name
        tiny.assert_equals_peft(completion, model, adapters.get(name))


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_variants_equal_peft(make_engine, tmp_path, backend, variant):
    model = tiny.make_model(tmp_path / "model", **VARIANTS[variant])
    adapter = tiny.make_adapter(model, tmp_path / "adapter")
    engine = make_engine(model, backend=backend, dtype="float32", adapters={"a": adapter})
    tiny.assert_equals_peft(engine.generate(tiny.tokens(70), adapter="a", **tiny.SCORED), model, adapter)


def test_a_tied_head_is_kept_once(make_engine, engine, tmp_path):
    tied = make_engine(tiny.make_model(tmp_path, tie_word_embeddings=True))
    table_bytes = 4 * tiny.VOCABULARY * tiny.SHAPE["hidden_size"]
    assert engine.stats()["weight_bytes"] - tied.stats()["weight_bytes"] == table_bytes


@pytest.fixture
def scratch_model(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "paligemma"}, "paligemma.* not a causal"),
        ({"model_type": "nonsense"}, "nonsense"),
        ({"is_encoder_decoder": True}, "not a causal"),
        ({"quantization_config": {"quant_method": "hqq", "bits": 4}}, "quantised with hqq"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "4"}}, "factor.*positive number"),
        ({"intermediate_size": 100}, r"gate_proj.weight of shape \[101, 72\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_what_cannot_run_is_refused_by_name(scratch_model, changes, message):
    tiny.edit_json(scratch_model / "config.json", **changes)
    with pytest.raises(LorakitError, match=message):
        Engine(scratch_model)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "config.json"),
        ("generation_config.json", b"[]", "generation_config.json"),
        ("tokenizer*", None, "tokenizer"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_folder_is_explained(scratch_model, pattern, content, message):
    for path in scratch_model.glob(pattern):
        path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(LorakitError, match=message):
        Engine(scratch_model)


def test_the_generation_config_gives_end_tokens_only(make_engine, engine, scratch_model):
    greedy = engine.generate(tiny.TEXT, max_tokens=8).token_ids
    settings = {"eos_token_id": [tiny.END, greedy[4]], "do_sample": True, "temperature": 9.0, "max_new_tokens": 1}
    tiny.edit_json(scratch_model / "generation_config.json", **settings)
    completion = make_engine(scratch_model).generate(tiny.TEXT)
    assert (completion.token_ids, completion.finish_reason) == (greedy[: greedy.index(greedy[4]) + 1], "stop")
    assert completion.text == engine.tokenizer.decode(completion.token_ids[:-1])
