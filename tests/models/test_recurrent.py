"""The families with recurrent layers against transformers with PEFT."""

import shutil
from contextlib import nullcontext
from functools import cache

import pytest
import tiny
import tiny_recurrent
import tiny_tasks

from lorakit import LorakitError, Request
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.export.merge import merge
from lorakit.lora.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

EVERYWHERE = {"target_modules": tiny_recurrent.PROJECTIONS}
KINDS = {
    "plain": EVERYWHERE,
    "dora": {"use_dora": True, "bias": "all", **EVERYWHERE},
    "saved": {"modules_to_save": ["norm", "embedding_norm", "in_proj", "in_proj_a"], "lora_bias": True},
}
PROMPT = tiny.tokens(70)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def make(case):
        folder = tmp_path_factory.mktemp(case)
        model = tiny_recurrent.make_model(folder / "model", case)
        return model, {name: tiny.make_adapter(model, folder / name, **config) for name, config in KINDS.items()}

    return make


@pytest.mark.parametrize("case", tiny_recurrent.CASES)
def test_a_mixed_batch_equals_peft(make_engine, saved, backend, case):
    model, adapters = saved(case)
    engine = make_engine(model, backend=backend, adapters=adapters, max_batch_tokens=37)
    assert engine.stats()["backend"] == backend
    base = tiny.oracle(model)
    for done in engine.generate([Request(PROMPT, adapter=name) for name in (None, *adapters)], **tiny.SCORED):
        assert tiny.distance(done, tiny.oracle(model, adapters.get(done.adapter))) < 1e-3, done.adapter
        assert done.adapter is None or tiny.distance(done, base) > 0.05, done.adapter


@pytest.mark.parametrize("case", ["lfm2", "qwen3_5", "granite_h"])
def test_blends_and_activated_lora(make_engine, saved, tmp_path, case):
    model, adapters = saved(case)
    parts = {"plain": adapters["plain"], "other": tiny.make_adapter(model, tmp_path / "other", 2, r=3, **EVERYWHERE)}
    activated = tiny.make_adapter(model, tmp_path / "activated", alora_invocation_tokens=[3, 4], **EVERYWHERE)
    engine = make_engine(model, adapters=parts | {"activated": activated})
    blend = {"plain": 0.5, "other": -1.0}
    requests = [Request(PROMPT, adapter=blend), Request([*PROMPT[:37], 3, 4, *PROMPT[37:]], adapter="activated")]
    blended, invoked = engine.generate(requests, logit_bias={3: -100}, **tiny.SCORED)
    tiny.assert_equals_peft(invoked, model, activated)

    merged, base = tiny.oracle(model), tiny.oracle(model).state_dict()
    for name, weight in blend.items():
        tuned = tiny.oracle(model, parts[name]).merge_and_unload().state_dict()
        for key, tensor in merged.state_dict().items():
            tensor += weight * (tuned[key] - base[key])
    assert tiny.distance(blended, merged) < 1e-3


@pytest.mark.parametrize("case", ["lfm3", "qwen3_5", "granite_h"])
def test_merging_and_live_loading(make_engine, saved, tmp_path, case):
    model, adapters = saved(case)
    engine = make_engine(model)
    engine.load_adapter("live", tiny.oracle(model, adapters["dora"]))
    done = engine.generate(PROMPT, adapter="live", **tiny.SCORED)
    tiny.assert_equals_peft(done, model, adapters["dora"])
    merge(open_source(adapters["dora"]), tmp_path / "merged", lambda total: nullcontext(lambda: None))
    assert tiny.distance(done, tiny.oracle(tmp_path / "merged")) < 1e-3


@pytest.mark.parametrize("case", ["lfm3", "qwen3_5", "granite_h"])
def test_verify_on_a_quantised_base(saved, case):
    model, adapters = saved(case)
    report = compare_with_peft(open_source(adapters["dora"]), str(model), ["The dog"], 1e-3, False, "nf4")
    assert (report["ok"], report["quantization"]) == (True, "nf4")
    assert report["quantized"]["largest_difference"] > 0.05


@pytest.mark.parametrize("case", ["lfm2", "qwen3_5"])
def test_an_embedding_adapter(saved, tmp_path, case):
    """It is trained on the decoder alone, whose keys have no "model." before them."""
    model, _ = saved(case)
    adapter = tiny_tasks.make_embedder(model, tmp_path, **EVERYWHERE)
    report = compare_with_peft(open_source(adapter), str(model), ["The dog"], 1e-3, False, None)
    assert (report["ok"], report["task"]) == (True, "embed")


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("lfm2", {"target_modules": r".*conv\.conv", "r": 72}),
        ("qwen3_5", {"modules_to_save": ["conv1d"]}),
    ],
)
def test_an_adapter_on_a_convolution_is_refused(make_engine, saved, tmp_path, case, config):
    model, _ = saved(case)
    with pytest.raises(LorakitError, match=r"conv(1d)?\..* changes a convolution"):
        make_engine(model, adapters={"a": tiny.make_adapter(model, tmp_path, **config)})


def test_a_model_without_attention(make_engine, tmp_path, backend):
    # transformers' own cache needs attention.
    config = {"layer_types": ["mamba"], "time_step_limit": (0.2, 1.0), "use_cache": False}
    model = tiny_recurrent.make_model(tmp_path, "granite_h", **config)
    engine = make_engine(model, backend=backend, max_batch_tokens=37)
    tiny.assert_equals_peft(engine.generate(PROMPT, **tiny.SCORED), model)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_5", {"hidden_act": "gelu_new"}, "recurrent layers have only the activation 'silu'"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "not a multiple"),
    ],
)
def test_a_config_that_the_recurrent_layers_cannot_run_is_refused(make_engine, saved, tmp_path, case, changes, message):
    model = shutil.copytree(saved(case)[0], tmp_path / "model")
    tiny.edit_json(model / "config.json", **changes)
    with pytest.raises(LorakitError, match=message):
        make_engine(model, backend="cpu")
