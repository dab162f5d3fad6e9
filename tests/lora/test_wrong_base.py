import json
import shutil

import pytest
import tiny
import torch

from lorakit import LorakitWarning
from lorakit.base.hub import ModelIdentity
from lorakit.lora.config import parse_config
from lorakit.lora.wrong_base import describe_wrong_base

LLAMA = "meta-llama/Meta-Llama-3-8B-Instruct"


def test_an_adapter_on_its_own_merged_model_gets_a_warning(make_engine, model, adapters, tmp_path):
    merged = shutil.copytree(model, tmp_path / model.name)  # under the same name, so that only its weights tell
    tiny.oracle(model, adapters["narrow"]).merge_and_unload().save_pretrained(merged)
    with pytest.warns(LorakitWarning, match=f"trained on {model}, not on {merged}, whose weights differ"):
        make_engine(merged, adapters={"a": adapters["narrow"]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_copy_of_the_base_under_another_name_gets_none(model, adapters, tmp_path, dtype):
    copy = shutil.copytree(model, tmp_path / "renamed")
    tiny.edit_tensors(copy / "model.safetensors", lambda tensors: {key: tensors[key].to(dtype) for key in tensors})
    config = parse_config(json.loads((adapters["plain"] / "adapter_config.json").read_text()))
    assert describe_wrong_base(config, ModelIdentity.of(str(copy))) is None


@pytest.mark.parametrize(
    ("trained_on", "served", "message"),
    [
        (LLAMA, LLAMA, None),
        ("unsloth/llama-3-8b-Instruct", LLAMA, None),
        ("/content/drive/model", LLAMA, None),
        (LLAMA, "/models/Meta-Llama-3-8B-Instruct", None),
        (LLAMA, "/models/meta-llama_Meta-Llama-3-8B-Instruct/", None),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", LLAMA, "which is quantised"),
        ("unsloth/llama-3-8b-Instruct-unsloth-bnb-4bit", "unsloth/llama-3-8b-Instruct", "which is quantised"),
        ("/content/llama-3-8b-Instruct-bnb-4bit", LLAMA, "which is quantised"),
        ("meta-llama/Meta-Llama-3-8B", LLAMA, f"not on {LLAMA}."),
        (LLAMA, "team/sql-Meta-Llama-3-8B-Instruct", "not on team/sql-"),
        (LLAMA, "/runs/merged", "unless that folder is a copy"),
    ],
)
def test_without_weights_to_compare_the_names_decide(trained_on, served, message):
    fields = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": trained_on}
    said = describe_wrong_base(parse_config(fields), ModelIdentity.of(served))
    assert said is None if message is None else message in said
