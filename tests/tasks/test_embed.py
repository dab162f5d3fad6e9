"""Embeddings = PEFT's hidden states, pooled as sentence-transformers' files say."""

import asyncio
import shutil

import numpy as np
import pytest
import tiny
from tiny_tasks import TEXTS, assert_close, embedding_oracle, make_embedder, pooled, write_json, write_pooling
from tokenizers import processors

from lorakit import LorakitError, Request


@pytest.fixture
def engine(make_task_engine):
    return make_task_engine()


@pytest.fixture(scope="module")
def oracle(model, task_adapters):
    return embedding_oracle(model, task_adapters["search"])


@pytest.fixture
def folder(task_adapters, tmp_path):
    return shutil.copytree(task_adapters["search"], tmp_path / "copy")


def encoded(engine, prompt=""):
    return [engine.tokenizer.encode(prompt + text) for text in TEXTS]


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_an_adapter_and_the_base_equal_peft(make_task_engine, backend, model, oracle, pooling):
    engine = make_task_engine(backend=backend, max_batch_tokens=16)
    found = engine.embed([Request(text, adapter=name) for text in TEXTS for name in ("search", None)], pooling=pooling)
    assert found.dtype == np.float32
    assert_close(found[0::2], pooled(oracle, encoded(engine), pooling))
    assert_close(found[1::2], pooled(embedding_oracle(model), encoded(engine), pooling))
    assert np.abs(found[0::2] - found[1::2]).max() > 0.01


@pytest.mark.parametrize(
    ("stated", "pooling"),
    [
        (None, "last"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, "mean"),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": ["mean"]}, "mean"),
    ],
)
def test_the_files_choose_the_pooling(engine, folder, oracle, stated, pooling):
    if stated:
        write_pooling(folder, "Normalize", **stated)
    engine.load_adapter("a", folder)
    assert_close(engine.embed(TEXTS, adapter="a"), pooled(oracle, encoded(engine), pooling))


def test_what_the_files_ask_for_and_lorakit_lacks_is_refused(engine, folder, oracle):
    write_pooling(folder, pooling_mode_cls_token=True, pooling_mode_max_tokens=True)
    engine.load_adapter("a", folder)
    with pytest.raises(LorakitError, match="cls and max pooling"):
        engine.embed("x", adapter="a")
    assert_close(engine.embed(TEXTS, adapter="a", pooling="mean"), pooled(oracle, encoded(engine), "mean"))
    write_pooling(folder, "Dense", pooling_mode="mean")
    with pytest.raises(LorakitError, match=r"models\.Dense"):
        engine.load_adapter("a", folder)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_go_before_the_text(engine, folder, oracle, include_prompt):
    write_pooling(folder, pooling_mode="mean", include_prompt=include_prompt)
    prompts = {"query": "Find the fox:\n", "document": "Keep:\n"}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "document"})
    engine.load_adapter("a", folder)
    for settings, prompt in [
        ({}, prompts["document"]),
        ({"prompt_name": "query"}, prompts["query"]),
        ({"prompt": "Own\n"}, "Own\n"),
        ({"prompt": ""}, ""),
    ]:
        skipped = 0 if include_prompt else len(engine.tokenizer.encode(prompt))
        expected = pooled(oracle, encoded(engine, prompt), "mean", skipped)
        assert_close(engine.embed(TEXTS, adapter="a", **settings), expected)
    with pytest.raises(LorakitError, match=r"no prompt named 'qeury'.*Did you mean 'query'"):
        engine.embed("x", adapter="a", prompt_name="qeury")


def test_truncation_keeps_the_end_token_that_the_tokenizer_adds(engine, folder, oracle):
    tokenizer = tiny.make_tokenizer()
    framing = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", tiny.END)])
    tokenizer.backend_tokenizer.post_processor = framing
    tokenizer.save_pretrained(folder)
    write_pooling(folder, pooling_mode="lasttoken")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    engine.load_adapter("a", folder)
    with pytest.raises(LorakitError, match=r"Item 1 .*max_seq_length is 12.*truncate_prompt_tokens"):
        engine.embed(TEXTS, adapter="a")
    expected = pooled(oracle, tokenizer(TEXTS, truncation=True, max_length=12)["input_ids"], "last")
    assert_close(engine.embed(TEXTS, adapter="a", truncate_prompt_tokens=-1), expected)


def test_fewer_dimensions_are_of_unit_length_too(engine, oracle):
    found = asyncio.run(engine.aembed(TEXTS, adapter="search", dimensions=10))
    assert_close(found, pooled(oracle, encoded(engine), "last", dimensions=10))
    assert engine.embed([], adapter="search").shape == (0, 72)
    with pytest.raises(LorakitError, match="have only 72"):
        engine.embed("x", adapter="search", dimensions=73)
    with pytest.raises(LorakitError, match="5 and 72 dimensions"):
        engine.embed(["x", Request("y", dimensions=5)], adapter="search")


def test_a_blend_embeds_as_a_scaled_adapter_does(engine, folder, model):
    tiny.edit_json(folder / "adapter_config.json", lora_alpha=4)
    expected = pooled(embedding_oracle(model, folder), encoded(engine), "last")
    assert_close(engine.embed(TEXTS, adapter={"search": 0.5}), expected)


def test_an_adapter_without_a_task_type_is_for_embedding_if_it_has_pooling_files(engine, model, tmp_path):
    folder = make_embedder(model, tmp_path, task_type=None)
    write_pooling(folder, pooling_mode="mean")
    engine.load_adapter("a", folder)
    assert_close(engine.embed(TEXTS, adapter="a"), pooled(embedding_oracle(model, folder), encoded(engine), "mean"))
    with pytest.raises(LorakitError, match="'a' is an embedding model"):
        engine.chat("x", adapter="a")


def test_the_files_can_put_texts_in_the_chat_template(engine, folder, oracle):
    write_pooling(folder, pooling_mode="mean", include_prompt=False)  # which holds only for plain text
    transformer = {
        "modality_config": {"text": {"method": "forward"}, "message": {"method": "forward", "format": "flat"}},
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        "do_lower_case": True,
    }
    write_json(folder / "sentence_bert_config.json", transformer)
    write_json(folder / "config_sentence_transformers.json", {"truncate_dim": 9})
    engine.load_adapter("a", folder)
    ids = engine.tokenizer.encode("<s>system\nfind</s><s>user\na fox</s><s>assistant\n")
    assert_close(engine.embed("A Fox", adapter="a", prompt="Find"), pooled(oracle, [ids], "mean", dimensions=9))
