"""Classifiers and reward models = PEFT, with their own heads, labels and padding."""

import asyncio
import shutil

import numpy as np
import pytest
import tiny
import tiny_tasks
import torch
from tiny_tasks import LABELS, TEXTS, classifier_base, classifier_oracle, distance, write_json

from lorakit import LorakitError, LorakitWarning, Request


@pytest.fixture
def engine(make_task_engine):
    return make_task_engine()


@pytest.fixture
def bare(task_adapters, tmp_path):
    """A copy of "mood" as PEFT saves it, without labels."""
    return shutil.copytree(task_adapters["mood"], tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))


def test_each_adapter_has_its_own_head_in_one_batch(make_task_engine, backend, model, task_adapters):
    engine = make_task_engine(backend=backend)
    results = engine.classify([Request(text, adapter=name) for text in TEXTS for name in ("mood", "reward")])
    assert engine.stats()["steps"] == 1
    assert distance(results[0::2], classifier_oracle(model, task_adapters["mood"])) < 1e-4
    assert distance(results[1::2], classifier_oracle(model, task_adapters["reward"], labels=1)) < 1e-4
    assert results[0].prompt_token_ids == engine.tokenizer.encode(TEXTS[0])
    for result in results[0::2]:
        assert result.label == LABELS[np.argmax(result.logits)]
        assert list(result.scores) == LABELS
        assert list(result.scores.values()) == pytest.approx(torch.tensor(result.logits).softmax(0).tolist())
    assert results[1].scores == {"LABEL_0": pytest.approx(float(torch.tensor(results[1].logits).sigmoid()))}
    tiny.assert_nothing_held(engine)


@pytest.mark.parametrize(
    ("problem_type", "activation"), [("multi_label_classification", torch.sigmoid), ("regression", torch.clone)]
)
def test_the_problem_type_decides_the_scores(engine, bare, problem_type, activation):
    write_json(bare / "config.json", {"problem_type": problem_type})
    engine.load_adapter("other", bare)
    (result,) = engine.classify(tiny.TEXT, adapter="other")
    assert list(result.scores.values()) == pytest.approx(activation(torch.tensor(result.logits)).tolist())


PADDED = [[5, 6, tiny.END], [5, tiny.END, 6, tiny.END, tiny.END], [tiny.END, tiny.END], [tiny.END, 7]]


@pytest.mark.parametrize("place", ["nowhere", "config", "tokenizer", "base"])
def test_padding_at_the_end_is_passed_over(make_engine, model, bare, tmp_path, place):
    if place == "config":
        write_json(bare / "config.json", {"pad_token_id": tiny.END})
    if place == "tokenizer":
        tokenizer = tiny.make_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.save_pretrained(bare)
    if place == "base":
        model = shutil.copytree(model, tmp_path / "model")
        tiny.edit_json(model / "config.json", pad_token_id=tiny.END)
    results = make_engine(model, adapters={"a": bare}).classify(PADDED, adapter="a")
    with_pad = distance(results, classifier_oracle(model, bare, pad_token_id=tiny.END))
    without_pad = distance(results, classifier_oracle(model, bare, pad_token_id=None))
    right, wrong = (without_pad, with_pad) if place == "nowhere" else (with_pad, without_pad)
    assert right < 1e-4
    assert wrong > 0.05


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"id2label": {"2": "glad", "0": "sad", "1": "calm"}}),
        ("config.json", {"label2id": {"glad": 2, "sad": 0, "calm": 1}, "id2label": {"0": "LABEL_0"}}),
        ("adapter_config.json", {"id2label": dict(enumerate(LABELS))}),
    ],
)
def test_labels_are_found(engine, bare, file, fields):
    engine.load_adapter("a", bare)
    assert list(engine.classify("x", adapter="a")[0].scores) == ["LABEL_0", "LABEL_1", "LABEL_2"]
    write_json(bare / "config.json", {})
    tiny.edit_json(bare / file, **fields)
    engine.load_adapter("a", bare)
    assert list(engine.classify("x", adapter="a")[0].scores) == LABELS


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id2label": {"0": "no", "1": "yes"}}, "names 2 labels, but the head has 3"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "from 0 to 2"),
        ({"id2label": {"0": "a", "1": "a", "2": "c"}}, "same label twice"),
        ({"id2label": LABELS}, "id2label must be an object"),
        ({"problem_type": "ranking"}, "problem_type"),
    ],
)
def test_labels_that_do_not_fit_are_refused(engine, bare, fields, cause):
    write_json(bare / "config.json", fields)
    with pytest.raises(LorakitError, match=cause):
        engine.load_adapter("a", bare)


def test_a_live_model_brings_its_labels_and_padding(engine, model):
    base = classifier_base(model, id2label=dict(enumerate(LABELS)), pad_token_id=tiny.END)
    tuned = tiny.make_tuned(base, task_type="SEQ_CLS")
    engine.load_adapter("live", tuned)
    results = engine.classify(PADDED, adapter="live")
    assert distance(results, tuned) < 1e-4
    assert list(results[0].scores) == LABELS


@pytest.mark.parametrize("config", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_token_can_be_added_without_a_language_head(engine, model, tmp_path, config):
    base = classifier_base(model)
    base.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    tuned = tiny.make_tuned(base, task_type="SEQ_CLS", **config)
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    engine.load_adapter("a", tmp_path)
    assert distance(engine.classify([[4, tiny.VOCABULARY, 9]], adapter="a"), tuned) < 1e-4


def test_adapters_that_differ_only_in_their_head_give_their_own_logits(engine, bare):
    head = "base_model.model.score.weight"
    tiny.edit_tensors(bare / "adapter_model.safetensors", lambda tensors: tensors | {head: -tensors[head]})
    engine.load_adapter("negated", bare)
    first, second = engine.classify([Request(tiny.TEXT, adapter=name) for name in ("mood", "negated")])
    assert first.logits == [-logit for logit in second.logits]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda head: None, "no tensor holds the head"),
        (lambda head: head[:, :5].contiguous(), r"score.weight has shape \[3, 5\]"),
        (lambda head: head * torch.nan, "score.weight holds NaN"),
    ],
)
def test_a_bad_head_is_refused(engine, bare, edit, cause):
    def with_other_head(tensors):
        head = edit(tensors.pop("base_model.model.score.weight"))
        return tensors if head is None else tensors | {"base_model.model.score.weight": head}

    tiny.edit_tensors(bare / "adapter_model.safetensors", with_other_head)
    with pytest.raises(LorakitError, match=cause):
        engine.load_adapter("a", bare)


def test_texts_come_in_many_forms(engine):
    expected = engine.classify(TEXTS, adapter="mood")
    ids = [result.prompt_token_ids for result in expected]
    for texts in (tuple(TEXTS), np.array(TEXTS), iter(TEXTS), ids):
        assert engine.classify(texts, adapter="mood") == expected
    for text in (TEXTS[0], ids[0], np.array(ids[0]), Request(TEXTS[0])):
        assert engine.classify(text, adapter="mood") == expected[:1]
    assert engine.classify([], adapter="mood") == []
    assert asyncio.run(engine.aclassify(TEXTS, adapter="mood")) == expected


@pytest.mark.parametrize(
    ("texts", "settings", "cause"),
    [
        (["fine", ""], {}, "Item 1 of the batch: The prompt is empty"),
        (["fine", None], {}, "Item 1 of the batch: A text must be a string"),
        ([["a premise", "a hypothesis"]], {}, "A text must be a string"),
        ({"text": "x"}, {}, "texts must be a string, or a list"),
        ([[5, tiny.VOCABULARY]], {}, "vocabulary"),
        ("fox " * 2000, {}, r"has \d+ tokens, but the context holds 1024.*set truncate_prompt_tokens to -1"),
        ("x", {"temperature": 1.0}, "'temperature' is not supported"),
        ("x", {"pooling": "mean"}, "'pooling' is not supported"),
        ("x", {"truncate_prompt_tokens": 0}, "at least 1"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused(engine, texts, settings, cause):
    with pytest.raises(LorakitError, match=cause):
        engine.classify(texts, adapter="mood", **settings)
    tiny.assert_nothing_held(engine)


@pytest.mark.parametrize(("count", "kept"), [(7, 7), (-1, 1024)])
def test_a_long_text_can_be_truncated(engine, count, kept):
    text = tiny.TEXT * 300
    (result,) = engine.classify(text, adapter="mood", truncate_prompt_tokens=count)
    assert result.prompt_token_ids == engine.tokenizer.encode(text)[:kept]


def test_the_wrong_task_is_refused_by_name(engine):
    for ask, cause in [
        (lambda: engine.chat("x", adapter="mood"), "'mood' is a classifier.*cannot generate.*engine.classify"),
        (lambda: engine.generate("x", adapter="search"), "'search' is an embedding model.*cannot generate"),
        (lambda: engine.generate("x", adapter={"plain": 1, "search": 1}), "'search' is an embedding model"),
        (lambda: engine.compare("x", [None, "reward"]), "'reward' is a classifier"),
        (lambda: engine.classify("x", adapter="plain"), "'plain' is for generating.*cannot classify"),
        (lambda: engine.classify("x", adapter="search"), "'search' is an embedding model.*engine.embed"),
        (lambda: engine.classify("x"), "base model is for generating.*Name an adapter"),
        (lambda: engine.classify("x", adapter={"mood": 0.5}), "'mood' is a classifier.*cannot be blended"),
        (lambda: engine.embed("x", adapter="mood"), "'mood' is a classifier.*cannot embed"),
        (lambda: engine.embed("x", adapter="plain"), "'plain' is for generating.*cannot embed"),
    ]:
        with pytest.raises(LorakitError, match=cause):
            ask()


def test_a_classifier_can_stand_in_the_models_place(make_engine, task_adapters, engine):
    with pytest.warns(LorakitWarning, match="That is an adapter"):
        alone = make_engine(task_adapters["mood"])
    assert alone.classify(TEXTS) == engine.classify(TEXTS, adapter="mood")


def test_a_folder_serves_classifiers_after_eviction(make_engine, task_adapters, engine):
    expected = {name: engine.classify(TEXTS, adapter=name) for name in ("mood", "reward")}
    one_adapter = engine.stats()["adapter_bytes"] // 3
    served = make_engine(adapters=None, adapter_dir=task_adapters["mood"].parent, adapter_memory=one_adapter)
    assert served.adapters == ["mood", "reward", "search"]
    for name in ("mood", "reward", "mood"):
        assert served.classify(TEXTS, adapter=name) == expected[name]
    assert served.stats()["adapters_evicted"] >= 2


def test_watching_picks_up_labels_that_are_saved_later(make_engine, bare, eventually):
    engine = make_engine(adapters={"a": bare}, watch=True)
    assert engine.classify("x", adapter="a")[0].label not in LABELS
    write_json(bare / "config.json", {"id2label": dict(enumerate(tiny_tasks.LABELS))})
    eventually(lambda: engine.classify("x", adapter="a")[0].label in LABELS)


def test_a_conversation_is_scored_as_a_trainer_renders_it(engine, model, task_adapters):
    chats = [[{"role": "user", "content": "A fox?"}, {"role": "assistant", "content": each}] for each in TEXTS]
    results = engine.classify(chats, adapter="reward")
    rendered = [engine.tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    assert [result.prompt_token_ids for result in results] == rendered
    assert distance(results, classifier_oracle(model, task_adapters["reward"], labels=1)) < 1e-4
    assert engine.classify(chats[0], adapter="reward") == results[:1]
    (opened,) = engine.classify(chats[0][:1], adapter="reward", add_generation_prompt=True)
    assert engine.tokenizer.decode(opened.prompt_token_ids).endswith("<s>assistant\n")
    with pytest.raises(LorakitError, match="only plain text can be truncated"):
        engine.classify(chats, adapter="reward", truncate_prompt_tokens=5)
