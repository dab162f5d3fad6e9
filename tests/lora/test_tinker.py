"""Tinker's adapters, which have LoRA on each third of a delta net's in_proj_qkv."""

import json
from contextlib import nullcontext

import pytest
import tiny
import tiny_recurrent
import torch
from safetensors.torch import save_file

from lorakit import LorakitError
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.export.merge import merge
from lorakit.lora.source import open_source

RANK = 3
ALPHA = 5
OUTPUTS = {"in_proj_q": 20, "in_proj_k": 20, "in_proj_v": 140, "in_proj_z": 140}
LAYERS = ("model.layers.0.linear_attn", "model.layers.2.linear_attn")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_recurrent.make_model(tmp_path_factory.mktemp("qwen"), "qwen3_5")


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    tensors = {}
    for layer in LAYERS:
        for part, outputs in OUTPUTS.items():
            tensors[key(layer, part, "A")] = 0.1 * torch.randn(RANK, tiny.SHAPE["hidden_size"])
            tensors[key(layer, part, "B")] = 0.1 * torch.randn(outputs, RANK)
    return tensors


def key(layer, part, matrix):
    return f"base_model.model.{layer}.{part}.lora_{matrix}.weight"


def write(folder, tensors, **fields):
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"} | fields
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def with_updates_added(model, tensors, scale):
    oracle = tiny.oracle(model)
    weights = oracle.state_dict()
    for layer in LAYERS:
        *thirds, gate = (scale * tensors[key(layer, part, "B")] @ tensors[key(layer, part, "A")] for part in OUTPUTS)
        weights[f"{layer}.in_proj_qkv.weight"] += torch.cat(thirds)
        weights[f"{layer}.in_proj_z.weight"] += gate
    return oracle


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("fields", "scale"),
    [({}, ALPHA / RANK), ({"target_modules": list(OUTPUTS), "use_rslora": True}, ALPHA / RANK**0.5)],
)
def test_the_parts_are_served_verified_and_merged(make_engine, qwen, tensors, tmp_path, fields, scale):
    adapter = write(tmp_path, tensors, **fields)
    done = make_engine(qwen, adapters={"a": adapter}).generate(tiny.TEXT, adapter="a", **tiny.SCORED)
    assert tiny.distance(done, with_updates_added(qwen, tensors, scale)) < 1e-3
    assert compare_with_peft(open_source(adapter), str(qwen), ["The dog"], 1e-3, False, None)["ok"]
    merge(open_source(adapter), tmp_path / "merged", lambda total: nullcontext(lambda: None), model=str(qwen))
    assert tiny.distance(done, tiny.oracle(tmp_path / "merged")) < 1e-3


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({key(LAYERS[0], "in_proj_k", "B"): None}, {}, "in_proj_k.lora_B.weight is missing"),
        ({key(LAYERS[0], "in_proj_k", "A"): torch.ones(RANK, 5)}, {}, "do not go together"),
        ({key(LAYERS[0], "in_proj_k", "B"): torch.ones(7, RANK)}, {}, "differ in their outputs"),
        ({key(LAYERS[0], "in_proj_v", "B"): torch.ones(7, RANK)}, {}, r"\[180, 9\] is needed"),
        ({key(LAYERS[0], "in_proj_qkv", "A"): torch.ones(RANK, 72)}, {}, "and its parts"),
        ({}, {"alpha_pattern": {"in_proj_v": 1}}, "other scales"),
        ({}, {"use_dora": True}, "plain LoRA only"),
    ],
)
def test_parts_that_cannot_be_joined_are_refused(make_engine, qwen, tensors, tmp_path, changes, fields, message):
    damaged = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    with pytest.raises(LorakitError, match=message):
        make_engine(qwen, adapters={"a": write(tmp_path, damaged, **fields)})
