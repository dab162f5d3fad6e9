import pytest
import tiny
import torch

from lorakit import LorakitError, Request

pytestmark = pytest.mark.usefixtures("compiled")


def rounded_oracle(model, adapter):
    """PEFT in float32, on a base whose weights were rounded as the docs say."""
    tuned = tiny.oracle(model, adapter)
    for name, weight in tuned.named_parameters():
        for group in weight.data.split(32, dim=1) if weight.ndim == 2 and "lora_" not in name else ():
            bits = (group.abs().amax(1, keepdim=True) / 127).view(torch.int32)
            scale = ((bits + 0xFFFF) & -0x10000).view(torch.float32)
            group.copy_(((group / scale + 128.5).floor() - 128) * scale)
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


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "int4"}, "one of int8"), ({"quantize": "int8", "backend": "reference"}, "compiled CPU backend")],
)
def test_refusals(make_engine, options, cause):
    with pytest.raises(LorakitError, match=cause):
        make_engine(**options)
