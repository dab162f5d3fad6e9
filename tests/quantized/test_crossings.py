"""A quantised base with towers, transformers' own layers, drafts and classifiers."""

import shutil

import pytest
import tiny
import tiny_tasks
import tiny_types
import tiny_vision
import torch
from peft import PeftModel
from quantized_samples import ADAPTERS, TOKENS, distance
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from lorakit import LorakitWarning
from lorakit.base.errors import ModelError
from lorakit.base.hub import Repository
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.lora.source import open_source
from lorakit.models import families
from lorakit.models.checkpoint import Checkpoint, StoredModule
from lorakit.models.formats.nf4 import Nf4Quantizer

FOREIGN = pytest.mark.filterwarnings("ignore:.*runs on transformers' own layers")


def round_to_nf4(model, folder):
    """In place, on every linear layer but the head. The samples show that these are bitsandbytes' weights."""
    for layer in model.modules():
        is_head = layer in (model.get_output_embeddings(), getattr(model, "score", None))
        if type(layer) in (torch.nn.Linear, Conv1D) and not is_head:
            round_weight(layer.weight.data.T if type(layer) is Conv1D else layer.weight.data, folder)
    return model


def round_weight(weight, folder):
    save_file({"one.weight": weight.contiguous()}, folder / "model.safetensors")
    module = StoredModule(Checkpoint(Repository(folder, ModelError)), "one", *weight.shape, torch.float32)
    weight.copy_(Nf4Quantizer().read(module).rows(0, len(weight)))


@pytest.mark.parametrize("family", ["idefics3", "mllama"])
def test_a_vision_model_is_quantised_with_its_tower(vision_models, open_seeing, tmp_path, family):
    model = vision_models(family)
    rounded = tiny_vision.Oracle(tmp_path / "rounded", model.processor)
    round_to_nf4(model.oracle(), tmp_path).save_pretrained(rounded.folder)
    engine = open_seeing(model, quantize="nf4")
    text = f"{model.processor.image_token}The quick fox"
    images = [tiny_vision.picture(0)]
    completion = engine.generate(text, images=images, adapter="everywhere", **tiny_vision.scored(model))
    assert rounded.distance(completion, text, images, model.adapters["everywhere"]) < 1e-3
    assert model.distance(completion, text, images, model.adapters["everywhere"]) > 0.01


def test_an_adapter_from_unsloth_gets_its_tower_whole(vision_models, make_engine, tmp_path):
    model = vision_models("llava")
    adapter = shutil.copytree(model.adapters["everywhere"], tmp_path / "adapter")
    notes = {"base_model_name_or_path": str(model.folder), "unsloth_training_method": "qlora"}
    tiny.edit_json(adapter / "adapter_config.json", **notes)
    weights = model.oracle()
    for layer in weights.model.language_model.modules():
        if type(layer) is torch.nn.Linear:
            round_weight(layer.weight.data, tmp_path)
    rounded = tiny_vision.Oracle(tmp_path / "rounded", model.processor)
    weights.save_pretrained(rounded.folder)

    engine = make_engine(None, adapters={"a": adapter})
    text = f"{model.processor.image_token}The quick fox"
    images = [tiny_vision.picture(0)]
    completion = engine.generate(text, images=images, adapter="a", **tiny_vision.scored(model))
    assert rounded.distance(completion, text, images, model.adapters["everywhere"]) < 1e-3
    with pytest.warns(LorakitWarning, match="quantize='nf4-unsloth'"):
        engine = make_engine(model.folder, adapters={"a": adapter}, quantize="nf4")
    completion = engine.generate(text, images=images, adapter="a", **tiny_vision.scored(model))
    assert rounded.distance(completion, text, images, model.adapters["everywhere"]) > 0.01


@FOREIGN
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["gpt2", "olmo2"])
def test_transformers_own_layers_are_quantised_and_stay_narrow(make_engine, tmp_path, model_type):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
    model = tiny.make_model(tmp_path / "model", model_type, **shape)
    adapter = tiny.make_adapter(model, tmp_path / "adapter", target_modules="all-linear", use_dora=True)
    engine = make_engine(model, adapters={"a": adapter}, quantize="nf4")
    completion = engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED)
    oracle = PeftModel.from_pretrained(round_to_nf4(tiny.oracle(model), tmp_path), adapter).eval()
    assert tiny.distance(completion, oracle) < 1e-3
    matrices = sum(each.nbytes for name, each in oracle.named_parameters() if name.endswith("base_layer.weight"))
    assert make_engine(model).stats()["weight_bytes"] - engine.stats()["weight_bytes"] > 0.8 * matrices


@FOREIGN
def test_a_quantised_projection_that_is_read_and_never_called_is_treated_as_in_peft(make_engine, tmp_path):
    model = tiny_types.make_model(tmp_path / "model", "mamba")
    adapter = tiny.make_adapter(model, tmp_path / "adapter", target_modules=["in_proj", "dt_proj"], bias="all")
    engine = make_engine(model, quantize="nf4")
    with pytest.warns(LorakitWarning, match=r"no effect on 2 of its modules: .*mixer\.dt_proj"):
        engine.load_adapter("a", adapter)
    oracle = PeftModel.from_pretrained(round_to_nf4(tiny.oracle(model), tmp_path), adapter).eval()
    assert tiny.distance(engine.generate(tiny.tokens(40), adapter="a", **tiny.SCORED), oracle) < 1e-3


@FOREIGN
@pytest.mark.parametrize("name", ["nf4-mixed", "gptq-4-act-order", "compressed-mixed"])
def test_a_quantised_checkpoint_runs_on_transformers_own_layers(make_engine, sample, monkeypatch, name):
    monkeypatch.setattr(families, "obstacle_to_decoder", lambda config: "this is a test")
    engine = make_engine(sample(name), adapters=ADAPTERS, dtype="float32")
    assert engine.stats()["backend"] == "reference"
    assert max(distance(engine, name, adapter) for adapter in ADAPTERS) < 1e-4


def test_a_quantised_model_drafts_and_is_drafted_for(make_engine, sample):
    alone = make_engine(sample("full"), quantize="nf4", dtype="float32")
    drafted = make_engine(
        sample("full"), quantize="nf4", dtype="float32", speculative=sample("awq"), speculative_tokens=3
    )
    settings = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}
    assert drafted.generate(TOKENS, **settings).token_ids == alone.generate(TOKENS, **settings).token_ids
    assert drafted.stats()["steps"] < alone.stats()["steps"]


def test_a_classifier_runs_and_is_verified_on_nf4(make_engine, model, task_adapters, tmp_path):
    reward = task_adapters["reward"]
    oracle = PeftModel.from_pretrained(round_to_nf4(tiny_tasks.classifier_base(model, 1), tmp_path), reward).eval()
    engine = make_engine(adapters={"reward": reward}, quantize="nf4")
    (result,) = engine.classify([TOKENS], adapter="reward")
    assert result.logits == pytest.approx(oracle(input_ids=torch.tensor([TOKENS])).logits[0].tolist(), abs=1e-3)
    for adapter in (reward, task_adapters["search"]):
        assert compare_with_peft(open_source(adapter), None, ["The quick fox"], 1e-3, False, "nf4")["ok"]
