"""What is in a GGUF adapter, and what is refused. llama_cpp_itself.py checks the answers."""

import gguf
import pytest
import tiny
import tiny_tasks
import torch
from safetensors.torch import load_file

from lorakit import LorakitError, LorakitWarning
from lorakit.export.gguf_adapter import write_gguf
from lorakit.lora.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")


def updates_in(path):
    """As llama.cpp computes them."""
    reader = gguf.GGUFReader(path)
    alpha = reader.fields["adapter.lora.alpha"].contents()
    tensors = {each.name: torch.tensor(each.data) for each in reader.tensors}
    updates = {}
    for name in {name.rpartition(".")[0] for name in tensors}:
        down, up = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]
        updates[name] = alpha / up.shape[1] * up @ down
    return updates


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_each_module_has_pefts_update_in_llama_cpps_order(tmp_path, family):
    base = tiny.make_model(tmp_path / "base", family)
    patterns = {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"k_proj": 3}}
    tuned = tiny.make_tuned(base, use_rslora=True, target_modules=["q_proj", "k_proj", "v_proj"], **patterns)
    tuned.save_pretrained(tmp_path / "adapter")
    (base / "model.safetensors").unlink()  # which is not needed
    write_gguf(open_source(tmp_path / "adapter"), tmp_path / "out.gguf")
    updates = updates_in(tmp_path / "out.gguf")
    assert len(updates) == 6
    for letter in "qkv":
        expected = tuned.get_submodule(f"model.model.layers.1.self_attn.{letter}_proj").get_delta_weight("default")
        if family == "llama" and letter != "v":
            expected = expected.view(-1, 12, 72)[:, [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]].flatten(0, 1)
        torch.testing.assert_close(updates[f"blk.1.attn_{letter}.weight"], expected)


@pytest.mark.parametrize(
    ("base", "config", "message"),
    [
        ({}, {"use_dora": True}, "cannot hold DoRA"),
        ({}, {"alora_invocation_tokens": [3]}, "Activated LoRA cannot be written"),
        ({}, {"lora_bias": True}, "cannot hold lora_bias"),
        ({"attention_bias": True}, {"bias": "all"}, "cannot hold saved biases"),
        ({}, {"modules_to_save": ["norm"]}, "cannot hold modules_to_save"),
        ({}, {"trainable_token_indices": [3]}, "cannot hold trainable tokens"),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}, "lm_head here.*tied"),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}, "embed_tokens here.*tied"),
        ({"model_type": "gpt2"}, {"target_modules": ["wpe"]}, "wpe, which llama.cpp does not apply"),
        ({"model_type": "opt", "ffn_dim": 8}, {"target_modules": ["q_proj"]}, "model type 'opt'"),
    ],
)
def test_what_llama_cpp_would_not_compute_is_refused(tmp_path, base, config, message):
    adapter = tiny.make_adapter(tiny.make_model(tmp_path / "base", **base), tmp_path / "adapter", **config)
    with pytest.raises(LorakitError, match=message):
        write_gguf(open_source(adapter), tmp_path / "out.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_a_classifier_and_an_embedder_are_refused(model, tmp_path):
    for make, task in ((tiny_tasks.make_classifier, "SEQ_CLS"), (tiny_tasks.make_embedder, "FEATURE_EXTRACTION")):
        with pytest.raises(LorakitError, match=task):
            write_gguf(open_source(make(model, tmp_path / task)), tmp_path / "out.gguf")


def test_an_embedder_without_a_task_type_is_known_by_its_pooling(model, tmp_path):
    adapter = tiny_tasks.make_embedder(model, tmp_path / "adapter", task_type=None)
    (adapter / "1_Pooling").mkdir()
    (adapter / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    with pytest.raises(LorakitError, match="pooling"):
        write_gguf(open_source(adapter), tmp_path / "out.gguf")


def test_a_saved_table_must_be_the_bases(model, tmp_path):
    adapter = tiny.make_adapter(model, tmp_path / "adapter", target_modules=["lm_head"])
    write_gguf(open_source(adapter), tmp_path / "same.gguf")
    assert list(updates_in(tmp_path / "same.gguf")) == ["output.weight"]
    key = "base_model.model.lm_head.base_layer.weight"
    weights = adapter / "adapter_model.safetensors"
    tiny.edit_tensors(weights, lambda tensors: tensors | {key: load_file(weights)[key] + 1})
    with pytest.raises(LorakitError, match="changed base weights"):
        write_gguf(open_source(adapter), tmp_path / "changed.gguf")
    grown = tiny.make_adapter(tiny.oracle(model, vocabulary=301), tmp_path / "grown")
    with pytest.raises(LorakitError, match="added tokens"):
        write_gguf(open_source(grown), tmp_path / "grown.gguf")


def test_of_a_vision_model_only_the_language_model_is_written(tiled, tmp_path):
    write_gguf(open_source(tiled.adapters["language"]), tmp_path / "out.gguf")
    assert "blk.0.ffn_up.weight" in updates_in(tmp_path / "out.gguf")
    with pytest.raises(LorakitError, match="vision tower"):
        write_gguf(open_source(tiled.adapters["everywhere"]), tmp_path / "all.gguf")


def test_an_adapters_own_template_and_end_token_are_not_lost_in_silence(scratch_adapter, tmp_path):
    tiny.make_tokenizer().save_pretrained(scratch_adapter)
    assert "stop" not in write_gguf(open_source(scratch_adapter), tmp_path / "same.gguf").text.split()
    (scratch_adapter / "chat_template.jinja").write_text("mine")
    (scratch_adapter / "generation_config.json").write_text('{"eos_token_id": [0, 1]}')
    with pytest.warns(LorakitWarning) as said:
        modelfile = write_gguf(open_source(scratch_adapter), tmp_path / "own.gguf")
    assert modelfile.text.endswith('\nPARAMETER stop "<s>"')
    assert "--chat-template-file" in str([each.message for each in said])
