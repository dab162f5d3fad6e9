"""Adapters that mlx-lm has saved, against mlx-lm's own log-probabilities. Run by `make test-mlx`."""

import json

import mlx.core as mx
import numpy as np
import pytest
import tiny
import torch
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

from lorakit import LorakitError
from lorakit.lora.conversion import convert
from lorakit.lora.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EMBEDDING = ["model.embed_tokens", "self_attn.v_proj"]


def save_adapter(model, folder, kind, keys):
    """As mlx-lm's trainer does, with noise in place of training."""
    tuned, _ = load_model(model)
    tuned.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(tuned, 1, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = tree_flatten(tuned.trainable_parameters())
    folder.mkdir()
    weights = {name: value + 0.05 * mx.random.normal(value.shape) for name, value in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"model": str(model), "fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def as_oracle(model, adapter):
    """mlx-lm's model, called as one of transformers is."""
    tuned = load_adapters(load_model(model)[0], adapter).eval()

    def forward(input_ids):
        logits = torch.from_numpy(np.array(tuned(mx.array(input_ids.tolist()))))
        return type("Output", (), {"logits": logits})

    return forward


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(("kind", "keys"), [("lora", None), ("dora", None), ("lora", EMBEDDING)], ids=str)
def test_an_adapter_gives_mlx_lms_answer_here_and_after_converting(make_engine, tmp_path, tied, kind, keys):
    model = tiny.make_model(tmp_path / "model", tie_word_embeddings=tied)
    adapter = save_adapter(model, tmp_path / "adapter", kind, keys)
    completion = make_engine(model, adapters={"a": adapter}).generate(tiny.TEXT, adapter="a", **tiny.SCORED)
    assert tiny.distance(completion, as_oracle(model, adapter)) < 1e-3
    convert(open_source(adapter), tmp_path / "converted")
    tiny.assert_equals_peft(completion, model, tmp_path / "converted")


def test_dora_on_the_embedding_is_refused_by_name(engine, model, tmp_path):
    with pytest.raises(LorakitError, match="DoRA on the embedding"):
        engine.load_adapter("a", save_adapter(model, tmp_path / "adapter", "dora", EMBEDDING))
