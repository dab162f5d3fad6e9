"""Which base an adapter gets, what it is warned of, and the commands on a quantised base."""

import re
import shutil

import pytest
import tiny
from quantized_samples import ADAPTERS, distance
from transformers import BitsAndBytesConfig

from lorakit import LorakitWarning
from lorakit.base.errors import ModelError, OptionError
from lorakit.base.hub import ModelIdentity
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.export.base_model import BaseModel
from lorakit.lora.config import parse_config
from lorakit.lora.quantization import UNSLOTH_PARTS, name_in
from lorakit.lora.source import open_source
from lorakit.lora.wrong_base import describe_wrong_base

QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
UNSLOTH = ["embed_tokens", "lm_head", "multi_modal_projector", "router", "mlp.gate", "mamba", "audio_tower", "visual"]


@pytest.fixture
def trained_on(tmp_path):
    def make(base, kind="lora", **notes):
        folder = shutil.copytree(ADAPTERS[kind], tmp_path / kind)
        tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base), **notes)
        return folder

    return make


def test_an_adapter_gets_the_quantised_base_that_it_names(make_engine, sample, trained_on):
    engine = make_engine(None, adapters={"dora": trained_on(sample("awq"), "dora")}, dtype="float32")
    assert engine.stats()["quantization"] == "awq"
    assert distance(engine, "awq", "dora") < 1e-4


def test_unsloths_note_of_qlora_chooses_nf4_unless_a_model_is_given(make_engine, sample, trained_on):
    adapters = {"lora": trained_on(sample("full"), unsloth_training_method="qlora")}
    assert distance(make_engine(None, adapters=adapters, dtype="float32"), "full", "lora") < 1e-4
    with pytest.warns(LorakitWarning, match="quantize='nf4'"):
        make_engine(sample("full"), adapters=adapters)
    make_engine(sample("full"), adapters=adapters, quantize="nf4")  # it has no part that Unsloth leaves whole


@pytest.mark.parametrize(
    ("trained", "served", "quantize", "message"),
    [
        ("nf4", "nf4", "nf4", None),
        ("nf4", "full", "nf4", None),
        ("full", "full", "nf4", None),
        ("nf4", "full", None, "which is quantised, .* quantize='nf4'"),
        ("nf4", "full", "int8", "which is quantised"),
        ("nf4-mixed", "full", "nf4", "Open the engine on that base.$"),
        ("fp4", "nf4", None, "which is quantised"),
        ("gptq-8", "gptq-4-act-order", None, "whose weights differ"),
        ("awq", "gptq-8", None, "which is quantised"),
        ("full", "awq", None, "right only if it was trained on the same quantised weights"),
    ],
)
def test_another_rounding_of_the_base_is_noticed(sample, trained, served, quantize, message):
    fields = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(sample(trained))}
    identity = ModelIdentity(str(sample(served)), None, None, sample(served), quantize)
    said = describe_wrong_base(parse_config(fields), identity)
    assert said is None if message is None else re.search(message, said)


@pytest.mark.parametrize(
    ("skipped", "fields", "name"),
    [
        (UNSLOTH, {}, "nf4"),
        ([*UNSLOTH, "model.layers.1.mlp.gate_proj"], {}, "nf4 with modules left whole"),
        (["lm_head", "multi_modal_projector"], {"vision_config": {}}, "nf4 with modules left whole"),
        (UNSLOTH, {"num_local_experts": 8}, "nf4 with modules left whole"),
        (["lm_head", *UNSLOTH_PARTS], {}, "nf4"),
        (["lm_head", *UNSLOTH_PARTS], {"vision_config": {}}, "nf4-unsloth"),
        (["lm_head", "model.layers.1.mlp", *UNSLOTH_PARTS], {"vision_config": {}}, "nf4 with modules left whole"),
        ([], {}, "nf4 with a quantised head"),
    ],
)
def test_skipped_modules_count_only_where_the_model_has_them(skipped, fields, name):
    assert name_in({"quantization_config": QLORA | {"llm_int8_skip_modules": skipped}, **fields}) == name


def test_a_live_model_is_told_from_the_engines_base(make_engine, sample):
    """Its config stands for the layers of bitsandbytes, which `make test-quantizers` has."""
    live = tiny.make_tuned(sample("full"))
    full = make_engine(sample("full"), backend="reference")
    narrow = make_engine(sample("full"), backend="reference", quantize="nf4")
    with pytest.warns(LorakitWarning, match="trained on the full weights"):
        narrow.load_adapter("a", live)
    full.load_adapter("a", live)
    assert narrow.stats()["adapter_bytes"] == full.stats()["adapter_bytes"]  # it brought no weights of its base

    live.config.quantization_config = BitsAndBytesConfig(**QLORA, llm_int8_skip_modules=UNSLOTH)
    narrow.load_adapter("b", live)
    with pytest.warns(LorakitWarning, match="The live PeftModel.*quantize='nf4'"):
        full.load_adapter("b", live)
    live.config.quantization_config = BitsAndBytesConfig(load_in_4bit=True)
    with pytest.warns(LorakitWarning, match="fp4 without double quantisation.*save_pretrained"):
        narrow.load_adapter("c", live)


def verify(adapter, model=None, quantize=None, full_model=None):
    return compare_with_peft(open_source(adapter), model, ["The quick fox"], 1e-4, False, quantize, full_model)


@pytest.mark.parametrize(("name", "kind"), [("nf4-mixed", "dora"), ("gptq-4-act-order", "saved"), ("w4a16", "dora")])
def test_verify_checks_on_the_quantised_base_and_measures_the_full_one(sample, trained_on, name, kind):
    report = verify(trained_on(sample(name), kind), full_model=str(sample("full")))
    assert (report["ok"], report["warnings"]) == (True, [])
    assert report["quantized"]["mean_difference"] > 0.01


def test_verify_finds_the_full_model_or_says_that_it_cannot(sample, scratch_sample, trained_on):
    report = verify(trained_on(sample("full"), "dora"), quantize="nf4")
    assert (report["ok"], report["quantization"]) == (True, "nf4")
    assert report["quantized"]["mean_difference"] > 0.01

    folder = scratch_sample("awq")
    adapter = trained_on(folder)
    report = verify(adapter)
    assert report["ok"]
    assert "--full-model" in report["warnings"][0]
    tiny.edit_json(folder / "config.json", _name_or_path=str(sample("full")))
    assert verify(adapter)["quantized"]["full_model"] == str(sample("full"))
    with pytest.raises(OptionError, match="this one is full"):
        verify(adapter, str(sample("full")), full_model=str(sample("full")))


def test_export_needs_only_the_shapes_of_a_quantised_base_or_refuses_it(sample, trained_on):
    base = BaseModel(open_source(trained_on(sample("nf4"))).config(), None)
    assert base.outline().modules.hidden_size == 64
    with pytest.raises(ModelError, match=r"is quantised \(nf4\).*--model"):
        base.with_weights()
