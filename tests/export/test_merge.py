"""A merged model, loaded by transformers, against PEFT on a fresh base."""

import json
from contextlib import nullcontext

import pytest
import tiny
import tiny_tasks
import tiny_vision
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)

from lorakit import LorakitError, LorakitWarning
from lorakit.export import shards
from lorakit.export.merge import merge
from lorakit.lora.conversion import convert
from lorakit.lora.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

TABLES = ["embed_tokens", "lm_head"]
ONE = {"target_modules": ["k_proj"]}
KINDS = {
    "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"q_proj": 3}},
    "dora": {"use_dora": True, "bias": "all", "target_modules": [*TABLES, "q_proj", "up_proj"]},
    "lora_bias": {"lora_bias": True, "target_modules": ["v_proj", "down_proj"]},
    "saved modules": {"modules_to_save": ["lm_head", "norm", "v_proj"], **ONE},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [9, 5, 7], **ONE},
}
PROMPT = [5, 7, 9, *tiny.tokens(30)]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(shards, "_ELEMENTS_AT_ONCE", 5000)


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def sharded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return tiny.make_model(folder, shard="100KB", tie_word_embeddings=request.param, attention_bias=True)


def merged(adapter, output=None, **options):
    output = output or adapter.with_name("merged")
    merge(open_source(adapter), output, lambda total: nullcontext(lambda: None), **options)
    return output


def load(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def gap(first, second, prompt=PROMPT):
    return float((tiny.oracle_logprobs(first, prompt) - tiny.oracle_logprobs(second, prompt)).abs().max())


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_equals_peft(sharded, tmp_path, kind):
    adapter = tiny.make_adapter(sharded, tmp_path / "adapter", **KINDS[kind])
    model = load(merged(adapter))
    base = tiny.oracle(sharded)
    assert gap(model, tiny.oracle(sharded, adapter)) < 1e-3 < 0.05 < gap(model, base)
    keeps_tie = kind in ("patterns", "lora_bias", "kept tied", "tokens")
    assert model.config.tie_word_embeddings == (base.config.tie_word_embeddings and keeps_tie)


@pytest.mark.parametrize("config", [{"trainable_token_indices": [300]}, {"target_modules": TABLES}], ids=str)
def test_added_tokens_come_with_their_tokenizer_template_and_end(make_engine, sharded, tmp_path, config):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "Q: {{ messages[0].content }}<done>"
    adapter = tiny.make_adapter(tiny.oracle(sharded, vocabulary=301), tmp_path / "adapter", **config)
    tokenizer.save_pretrained(adapter)
    folder = merged(adapter)
    model = load(folder)
    expected = tiny.oracle(sharded, adapter, vocabulary=301)
    assert gap(model, expected, [300, *PROMPT]) < 1e-3
    assert model.generation_config.eos_token_id == [tiny.END, 300]
    chat = [{"role": "user", "content": "Hello"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"]
    assert prompt == tokenizer.encode("Q: Hello<done>")
    assert tiny.distance(make_engine(folder).chat(chat, **tiny.SCORED), expected) < 1e-3


def test_a_template_alone_replaces_the_bases_wherever_that_is_kept(scratch_adapter, tmp_path):
    base = tiny.make_model(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    tiny.edit_json(base / "tokenizer_config.json", chat_template="old")
    assert (
        AutoTokenizer.from_pretrained(merged(scratch_adapter, tmp_path / "a", model=str(base))).chat_template == "old"
    )
    (scratch_adapter / "chat_template.jinja").write_text("né\r\nw", "utf-8-sig")
    folder = merged(scratch_adapter, model=str(base))
    assert AutoTokenizer.from_pretrained(folder).chat_template == "né\nw"
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())


@pytest.mark.parametrize(
    ("family", "targets", "saved"),
    [
        ("gpt2", ["c_attn", "c_proj", "wte"], ["ln_f", "c_fc"]),
        ("gemma2", ["o_proj", "embed_tokens"], ["input_layernorm"]),
        ("phi3", ["qkv_proj", "gate_up_proj"], None),
        ("mixtral", ["q_proj"], None),
    ],
)
def test_other_layouts(tmp_path, family, targets, saved):
    base = tiny.make_model(tmp_path / "base", family, intermediate_size=104)
    if family == "gpt2":  # as the original files have it
        path = base / "model.safetensors"
        tiny.edit_tensors(path, lambda all: {key.removeprefix("transformer."): each for key, each in all.items()})
    adapter = tiny.make_adapter(
        base, tmp_path / "adapter", target_modules=targets, modules_to_save=saved, use_dora=True
    )
    assert gap(load(merged(adapter)), tiny.oracle(base, adapter)) < 1e-3


def test_a_vision_model_with_its_tower(seeing, tmp_path):
    adapter = seeing.make_adapter(tmp_path / "adapter", target_modules="all-linear", modules_to_save=["lm_head"])
    folder = merged(adapter)
    inputs = seeing.processor(text="<image>A cat", images=[[tiny_vision.picture(0)]], return_tensors="pt")
    with torch.no_grad():
        logits = load(folder, AutoModelForImageTextToText)(**inputs).logits
        torch.testing.assert_close(logits, seeing.oracle(adapter)(**inputs).logits, atol=1e-3, rtol=0)
    if seeing.family != "qwen2_5_vl":  # whose processor needs torchvision
        assert AutoProcessor.from_pretrained(folder).chat_template == tiny_vision.TEMPLATE


def test_a_classifier_keeps_its_head_labels_and_padding(make_engine, sharded, tmp_path):
    adapter = tiny_tasks.make_classifier(sharded, tmp_path / "adapter")
    tiny_tasks.write_json(adapter / "config.json", {"id2label": dict(enumerate(tiny_tasks.LABELS)), "pad_token_id": 1})
    convert(open_source(adapter), tmp_path / "copy")
    folder = merged(tmp_path / "copy")
    results = make_engine(folder).classify(["The dog", "padded</s>"])
    assert list(results[0].scores) == tiny_tasks.LABELS
    assert tiny_tasks.distance(results, tiny_tasks.classifier_oracle(sharded, adapter, pad_token_id=1)) < 1e-4
    assert tiny_tasks.distance(results, load(folder, AutoModelForSequenceClassification)) < 1e-4

    again = tiny_tasks.make_classifier(folder, tmp_path / "again", seed=2)
    results = make_engine(merged(again, tmp_path / "twice")).classify(["The dog"])
    assert tiny_tasks.distance(results, tiny_tasks.classifier_oracle(folder, again)) < 1e-4


def test_an_embedder_keeps_its_pooling(make_engine, sharded, tmp_path):
    adapter = tiny_tasks.make_embedder(sharded, tmp_path / "adapter")
    tiny_tasks.write_pooling(adapter, pooling_mode="mean")
    folder = merged(adapter)
    expected = tiny_tasks.pooled(tiny_tasks.embedding_oracle(sharded, adapter), [PROMPT], "mean")
    tiny_tasks.assert_close(tiny_tasks.pooled(load(folder, AutoModel), [PROMPT], "mean"), expected)
    tiny_tasks.assert_close(make_engine(folder).embed([PROMPT]), expected)


def test_the_bases_type_is_kept_unless_another_is_asked_for(tmp_path):
    base = tiny.make_model(tmp_path / "base", dtype=torch.bfloat16)
    adapter = tiny.make_adapter(base, tmp_path / "adapter", **ONE)
    narrow = load(merged(adapter))
    wide = load(merged(adapter, tmp_path / "wide", dtype="float32"))
    assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    assert gap(wide, tiny.oracle(base, adapter)) < 1e-3
    torch.testing.assert_close(narrow.state_dict(), wide.bfloat16().state_dict(), rtol=0, atol=0)


def test_mlx_lora_on_a_tied_embedding_stays_tied(tmp_path):
    base = tiny.make_model(tmp_path / "base", tie_word_embeddings=True)
    left = torch.randn(300, 4)
    right = torch.randn(4, 72)
    adapter = tmp_path / "mlx"
    adapter.mkdir()
    save_file({"model.embed_tokens.lora_a": left, "model.embed_tokens.lora_b": right}, adapter / "adapters.safetensors")
    config = {"model": str(base), "lora_parameters": {"rank": 4, "scale": 2.0}}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    expected = load_file(base / "model.safetensors")
    expected["model.embed_tokens.weight"] += 2 * left @ right
    torch.testing.assert_close(load_file(merged(adapter) / "model.safetensors"), expected)


def test_merging_twice_is_warned_of(scratch_adapter, tmp_path):
    once = merged(scratch_adapter)
    with pytest.warns(LorakitWarning, match="whose weights differ"):
        merged(scratch_adapter, tmp_path / "twice", model=str(once))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"alora_invocation_tokens": [3]}, {}, "Activated LoRA cannot be merged"),
        ({"target_modules": ["lm_head"], "lora_bias": True}, {}, "lora_bias cannot be merged.*lm_head.bias"),
        ({"lora_alpha": 10**9}, {"dtype": "float16"}, "too large for float16"),
        ({}, {"model": "./nowhere"}, "does not exist"),
    ],
)
def test_a_refusal_leaves_nothing(model, tmp_path, config, options, message):
    adapter = tiny.make_adapter(model, tmp_path / "adapter", **config)
    with pytest.raises(LorakitError, match=message):
        merged(adapter, **options)
    assert list(tmp_path.iterdir()) == [adapter]


def test_nothing_is_overwritten_even_if_it_appears_meanwhile(model, scratch_adapter, tmp_path):
    with pytest.raises(LorakitError, match="already exists"):
        merged(scratch_adapter, model)
    output = tmp_path / "out"
    output.mkdir()
    with pytest.raises(LorakitError, match="already exists"):
        merge(open_source(scratch_adapter), output, lambda total: nullcontext((output / "mine").touch))
    assert [path.name for path in output.iterdir()] == ["mine"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "scratch"]
