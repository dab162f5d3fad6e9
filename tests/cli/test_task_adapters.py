"""The commands, on classifiers and embedding adapters."""

import json
import shutil

import pytest
import tiny
import tiny_tasks
from tiny_tasks import LABELS

from lorakit.lora.config import AdapterConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(("name", "task"), [("mood", "classify"), ("reward", "classify"), ("search", "embed")])
def test_verify_passes_what_matches_and_catches_a_wrong_scale(run, task_adapters, monkeypatch, name, task):
    result = run("adapters", "verify", task_adapters[name], "--json")
    report = json.loads(result.out)
    assert (result.code, report["ok"], report["task"], result.err) == (0, True, task, "")
    assert report["largest_difference"] < 1e-4 < 0.05 < report["distance_from_base"]

    scale_of = AdapterConfig.scale_of
    monkeypatch.setattr(AdapterConfig, "scale_of", lambda self, module: 1.05 * scale_of(self, module))
    result = run("adapters", "verify", task_adapters[name])
    assert (result.code, "does not match" in result.out) == (1, True)


def test_verify_finds_the_model_that_an_embedding_adapter_was_trained_in(run, model, tmp_path, compiled):
    adapter = tiny.make_adapter(model, tmp_path / "a", task_type="FEATURE_EXTRACTION")  # with a language head
    result = run("adapters", "verify", adapter, "--quantize", "int8")
    assert (result.code, "On an int8 base, values of embeddings move" in result.out) == (0, True)


def test_verify_notices_that_only_the_head_was_trained(run, task_adapters, tmp_path):
    folder = shutil.copytree(task_adapters["mood"], tmp_path / "a")
    tiny.edit_json(folder / "config.json", pad_token_id=tiny.END)
    weights = folder / "adapter_model.safetensors"
    tiny.edit_tensors(weights, lambda tensors: {key: tensors[key] * ("lora_B" not in key) for key in tensors})
    result = run("adapters", "verify", folder)
    assert (result.code, "only its head acts" in result.out) == (1, True)


def test_inspect_and_convert_keep_labels_and_pooling(run, task_adapters, tmp_path):
    def inspect(folder):
        return json.loads(run("adapters", "inspect", folder, "--json").out)

    folder = shutil.copytree(task_adapters["mood"].parent, tmp_path / "adapters")
    tiny_tasks.write_pooling(folder / "search", pooling_mode="mean")
    listed = json.loads(run("adapters", "list", "--json").out)
    assert [each["task"] for each in listed] == ["classify", "classify", "embed"]
    assert listed[0]["kind"] == ["LoRA"]
    assert "sad, calm, glad" in run("adapters", "inspect", "mood").out
    for name in ("mood", "search"):
        assert run("adapters", "convert", name, f"converted-{name}").code == 0
    assert inspect("converted-mood")["labels"] == LABELS
    assert inspect("converted-search")["pooling"] == "mean"
    (folder / "mood" / "config.json").unlink()
    assert "Its labels have no names" in inspect("mood")["suspicious"][0]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_chat_refuses_a_classifier_and_leaves_it_out_of_a_comparison(
    run, model, make_engine, adapters, task_adapters, tmp_path, is_remote
):
    folder = shutil.copytree(task_adapters["mood"].parent, tmp_path / "served")
    shutil.copytree(adapters["wide"], folder / "wide")
    flags = ["--model", model, "--adapter-dir", folder]
    if is_remote:
        server = make_engine(adapters=None, adapter_dir=folder).serve(port=0)
        flags = ["--url", f"http://127.0.0.1:{server.port}"]
    result = run("chat", *flags, stdin="/set max_tokens 2\n/adapter mood\n/compare Two words\n/reload mood\n")
    assert "The adapter 'mood'" in result.err
    assert "Comparing base, wide on" in result.err
    assert "Reloaded mood." in result.err


def test_verify_refuses_a_prompt_that_is_not_unicode(run, task_adapters):
    result = run("adapters", "verify", task_adapters["mood"], "--prompt", "\udcff")
    assert (result.code, "--prompt is not valid Unicode" in result.err) == (1, True)


def test_generate_refuses_a_classifier(run, model, task_adapters):
    result = run("generate", "Hello", "--model", model, "--adapter", task_adapters["mood"])
    assert (result.code, "'mood' is a classifier" in result.err) == (1, True)
