"""Whole classifiers and headless decoders = transformers, and adapters run on them."""

import warnings

import pytest
import tiny
import tiny_tasks
from tiny_tasks import EXACT, LABELS, TEXTS, assert_close, distance, pooled
from transformers import AutoModel

from lorakit import LorakitError, LorakitWarning

# Tied and untied heads, a scaled embedding with capped logits, and one that runs on transformers' layers.
FAMILIES = {
    "qwen3": {"tie_word_embeddings": False},
    "gemma2": {"tie_word_embeddings": True, "sliding_window": 8},
    "olmo2": {"tie_word_embeddings": False},
}


def save(network, folder):
    network.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_checkpoints_equal_transformers(make_engine, tmp_path, family):
    model = tiny.make_model(tmp_path / "model", family, **FAMILIES[family])
    classifier = tiny_tasks.classifier_base(model, id2label=dict(enumerate(LABELS)), pad_token_id=tiny.END).eval()
    decoder = AutoModel.from_pretrained(model, **EXACT).eval()
    headless = save(decoder, tmp_path / "headless")
    tiny_tasks.write_pooling(headless, pooling_mode="mean")
    with warnings.catch_warnings(action="ignore", category=LorakitWarning):  # that one of them is slower
        classifying = make_engine(save(classifier, tmp_path / "classifier"), max_batch_tokens=16)
        embedding = make_engine(headless, max_batch_tokens=16)

    results = classifying.classify([*TEXTS, "padded</s>"])
    assert distance(results, classifier) < 1e-4
    assert list(results[0].scores) == LABELS
    ids = [embedding.tokenizer.encode(text) for text in TEXTS]
    assert_close(embedding.embed(TEXTS), pooled(decoder, ids, "mean"))
    with pytest.raises(LorakitError, match=r"base model is a classifier.*cannot generate"):
        classifying.generate("x")
    with pytest.raises(LorakitError, match=r"base model is an embedding model.*cannot generate"):
        embedding.chat("x")

    # An adapter takes from its base what it does not say itself.
    tuned = tiny.make_tuned(classifier, task_type="SEQ_CLS")
    tuned.save_pretrained(tmp_path / "tuned")
    classifying.load_adapter("a", tmp_path / "tuned")
    results = classifying.classify([*TEXTS, "padded</s>"], adapter="a")
    assert distance(results, tuned) < 1e-4
    assert list(results[0].scores) == LABELS
    tuned = tiny.make_tuned(decoder, task_type="FEATURE_EXTRACTION")
    embedding.load_adapter("a", tuned)
    assert_close(embedding.embed(TEXTS, adapter="a"), pooled(tuned, ids, "mean"))


@pytest.fixture
def headless(model, tmp_path):
    return save(AutoModel.from_pretrained(model), tmp_path / "headless")


def test_a_headless_model_may_keep_a_language_models_name(make_engine, engine, headless, adapters):
    tiny.edit_json(headless / "config.json", architectures=["LlamaForCausalLM"])
    embedding = make_engine(headless)
    assert (embedding.embed(TEXTS) == engine.embed(TEXTS)).all()
    with pytest.raises(LorakitError, match=r"'CAUSAL_LM', but .* is an embedding model"):
        embedding.load_adapter("a", adapters["plain"])
    with pytest.raises(LorakitError, match="cannot draft"):
        make_engine(speculative=headless)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"is_causal": False}, "not a causal language model"),
        ({"auto_map": {"AutoModel": "own.BidirectionalModel"}}, "code of its own"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "score.weight"),
    ],
)
def test_a_checkpoint_that_would_compute_otherwise_is_refused(make_engine, headless, config, cause):
    tiny.edit_json(headless / "config.json", **config)
    with pytest.raises(LorakitError, match=cause):
        make_engine(headless)
