"""Tiny classifiers and embedding models, made by transformers and PEFT, which are also their oracle."""

import json

import numpy as np
import tiny
import torch
from peft import PeftModel
from transformers import AutoModel, AutoModelForSequenceClassification

LABELS = ["sad", "calm", "glad"]
TEXTS = ["The quick brown fox", tiny.TEXT, "x", "the dog sleeps " * 9]
EXACT = {"dtype": torch.float32, "attn_implementation": "eager"}


def classifier_base(model, labels=3, **config):
    torch.manual_seed(7)
    return AutoModelForSequenceClassification.from_pretrained(model, num_labels=labels, **EXACT, **config)


def make_classifier(model, folder, labels=3, seed=1, **config):
    tuned = tiny.make_tuned(classifier_base(model, labels), seed, **{"task_type": "SEQ_CLS"} | config)
    tuned.save_pretrained(folder)
    return folder


def make_embedder(model, folder, seed=1, **config):
    base = AutoModel.from_pretrained(model, **EXACT)
    tiny.make_tuned(base, seed, **{"task_type": "FEATURE_EXTRACTION"} | config).save_pretrained(folder)
    return folder


def classifier_oracle(model, adapter, labels=3, **config):
    return PeftModel.from_pretrained(classifier_base(model, labels, **config), adapter).eval()


def embedding_oracle(model, adapter=None):
    base = AutoModel.from_pretrained(model, **EXACT)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


@torch.no_grad()
def distance(results, oracle):
    """The largest difference from the oracle in any logit."""
    expected = [oracle(input_ids=torch.tensor([each.prompt_token_ids])).logits[0] for each in results]
    return float((torch.tensor([each.logits for each in results]) - torch.stack(expected)).abs().max())


@torch.no_grad()
def pooled(oracle, token_lists, pooling, skipped=0, dimensions=None):
    rows = []
    for tokens in token_lists:
        hidden = oracle(input_ids=torch.tensor([tokens])).last_hidden_state[0, :, :dimensions]
        rows.append(hidden[-1] if pooling == "last" else hidden[skipped:].mean(0))
    return torch.nn.functional.normalize(torch.stack(rows)).numpy()


def assert_close(found, expected, tolerance=2e-5):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < tolerance


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_pooling(folder, *modules, **pooling):
    """sentence-transformers' files. `modules` follow the pooling."""
    kinds = ["Transformer", "Pooling", *modules]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    listed = [
        {"idx": index, "name": str(index), "path": paths[index], "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling" / "config.json", pooling)
