import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from lorakit import LorakitError, Request
from lorakit.backends.choice import choose_backend
from lorakit.base.options import EngineOptions

pytestmark = pytest.mark.usefixtures("compiled")


def rounded_oracle(model, adapter):
    """PEFT in float32, on a base whose weights were rounded to int8."""
    backend = choose_backend(EngineOptions.parse({"device": "cpu"}), torch.float32)
    tuned = tiny.oracle(model, adapter)
    for name, weight in tuned.named_parameters():
        if weight.ndim == 2 and "lora_" not in name:
            matrix = backend.pack_rounded([weight.data], None, bits=8)
            weight.data.copy_(backend.unpack_matrix(matrix, 0, len(weight)))
    return tuned


def test_it_equals_peft_on_a_rounded_base_whatever_the_batch(make_engine, model, adapters):
    engine, names = make_engine(quantize="int8", max_batch_tokens=11), [None, *adapters]
    together = engine.generate([Request(tiny.TEXT, adapter=name) for name in names], **tiny.SCORED)
    for name, completion in zip(names, together, strict=True):
        assert tiny.distance(completion, rounded_oracle(model, adapters.get(name))) < 1e-3
        assert 1e-3 < tiny.distance(completion, tiny.oracle(model, adapters.get(name))) < 0.3
        assert tiny.essence(engine.generate(tiny.TEXT, adapter=name, **tiny.SCORED)) == tiny.essence(completion)
    assert engine.stats()["weight_bytes"] < 0.55 * make_engine().stats()["weight_bytes"]


@pytest.mark.parametrize("config", [{"use_dora": True}, {"target_modules": ["embed_tokens", "lm_head"]}])
def test_an_adapter_is_set_against_the_unrounded_base(make_engine, model, tmp_path, config):
    adapter = tiny.make_adapter(model, tmp_path, **config)
    plain, rounded = (make_engine(adapters={"it": adapter}, quantize=kind) for kind in (None, "int8"))
    assert rounded.stats()["adapter_bytes"] == plain.stats()["adapter_bytes"]  # so no saved row passed for a change
    assert tiny.distance(rounded.generate(tiny.TEXT, adapter="it", **tiny.SCORED), tiny.oracle(model, adapter)) < 0.3


def test_the_unrounded_base_is_found_from_another_working_folder(make_engine, model, tmp_path, monkeypatch):
    adapter = tiny.make_adapter(model, tmp_path, use_dora=True)
    monkeypatch.chdir(model.parent)
    engine = make_engine(model.name, quantize="int8")
    monkeypatch.chdir(tmp_path)
    engine.load_adapter("it", adapter)
    assert tiny.distance(engine.generate(tiny.TEXT, adapter="it", **tiny.SCORED), tiny.oracle(model, adapter)) < 0.3


def plant_outliers(tensors):
    """Makes some activations huge and their weights tiny, which in float32 changes nothing. And one weight huge."""
    for key, tensor in tensors.items():
        if key.endswith("post_attention_layernorm.weight"):
            tensor[[3, 40]] *= 2.0**14
        if key.endswith(("gate_proj.weight", "up_proj.weight")):
            tensor[:, [3, 40]] /= 2.0**14
        if key.endswith("up_proj.weight"):
            tensor[7] *= 2.0**12
        if key.endswith("down_proj.weight"):
            tensor[:, 7] /= 2.0**12
    tensors["model.layers.0.mlp.down_proj.weight"][5, 9] = 100
    return tensors


def test_outliers_cost_the_default_rounding_no_accuracy(make_engine, tmp_path):
    model = tiny.make_model(tmp_path, dtype=torch.bfloat16)
    tiny.edit_tensors(model / "model.safetensors", plant_outliers)
    completion = make_engine(model, dtype="bfloat16").generate(tiny.TEXT, **tiny.SCORED)
    assert tiny.distance(completion, tiny.oracle(model)) < 0.02


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_rounding_lets_a_request_that_overflows_fail_alone(make_engine, model, tmp_path, quantize):
    adapter = tiny.make_adapter(model, tmp_path)
    path = adapter / "adapter_model.safetensors"
    tiny.edit_tensors(path, lambda tensors: {key: tensor * 1e30 for key, tensor in tensors.items()})
    engine = make_engine(dtype="bfloat16", quantize=quantize, adapters={"huge": adapter})
    alone = engine.generate("Hello", **tiny.SCORED)
    good, bad = engine.generate([Request("Hello"), Request(tiny.TEXT, adapter="huge")], **tiny.SCORED)
    assert tiny.essence(good) == tiny.essence(alone)
    assert "NaN" in bad.error


@pytest.mark.parametrize("change", ["none", "deleted", "replaced"])
def test_the_default_rounding_needs_no_file_to_stay_right(make_engine, tmp_path, change):
    model = tiny.make_model(tmp_path / "model", dtype=torch.bfloat16)
    dora = tiny.make_adapter(model, tmp_path / "dora", use_dora=True)
    tables = tiny.make_adapter(model, tmp_path / "tables", target_modules=["embed_tokens", "lm_head"])
    oracles = {adapter: tiny.oracle(model, adapter) for adapter in (dora, tables)}
    engine = make_engine(model, dtype="bfloat16")
    weights = model / "model.safetensors"
    if change == "deleted":
        weights.unlink()
    if change == "replaced":
        save_file({key: 3 * tensor for key, tensor in load_file(weights).items()}, weights)
    for adapter, oracle in oracles.items():
        engine.load_adapter(adapter.name, adapter)
        assert tiny.distance(engine.generate(tiny.TEXT, adapter=adapter.name, **tiny.SCORED), oracle) < 0.05
    engine.unload_adapter("dora")
    table_bytes = oracles[tables].get_output_embeddings().weight.numel() * torch.bfloat16.itemsize
    assert (engine.stats()["adapter_bytes"] < table_bytes) == (change == "none")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "int4"}, "one of int8"), ({"quantize": "int8", "backend": "reference"}, "compiled CPU backend")],
)
def test_refusals(make_engine, options, cause):
    with pytest.raises(LorakitError, match=cause):
        make_engine(**options)
