"""How a model's way to run is found, and what an adapter reaches on the paged cache."""

import model_type_checks
import pytest
import tiny
import tiny_types

from lorakit import LorakitError
from lorakit.models import config

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:.*transformers' own layers"),
]


def test_adapters_on_experts_share_the_paged_cache_and_blend(make_engine, tmp_path):
    """OLMoE's layers ignore the window in its config."""
    model = tiny_types.make_model(tmp_path / "model", "olmoe", sliding_window=9)
    engine = make_engine(model, max_batch_tokens=model_type_checks.CHUNK, speculative="ngram")
    oracles = model_type_checks.load_adapters(engine, model, tmp_path)
    model_type_checks.assert_equals_peft(engine, oracles)
    assert engine.generate(tiny.tokens(45), adapter="plain", max_tokens=1).cached_tokens == 32

    engine.load_adapter("twin", tmp_path / "plain")
    blended = engine.generate(tiny.tokens(20), adapter={"plain": 0.25, "twin": 0.75}, **tiny.SCORED)
    assert tiny.distance(blended, oracles["plain"]) < 1e-3


@pytest.mark.parametrize(("model_type", "is_paged"), [("cohere2", True), ("llama4_text", False)])
def test_a_window_is_paged_and_a_chunk_is_not(make_engine, tmp_path, model_type, is_paged):
    """Both are longer than the probe, so only their masks tell."""
    model = tiny_types.make_model(tmp_path, model_type)
    engine = make_engine(model)
    tiny.assert_equals_peft(engine.generate(tiny.tokens(50), **tiny.SCORED), model)
    assert engine.generate(tiny.tokens(50), max_tokens=1).cached_tokens == (48 if is_paged else 0)


@pytest.mark.parametrize("model_type", ["aya_vision", "mistral4"])
def test_the_text_of_a_model_for_images_runs_with_an_adapter_on_everything(make_engine, tmp_path, model_type):
    model = tiny_types.make_model(tmp_path / "model", model_type)
    tuned = tiny.make_tuned(tiny_types.load_model(model), task_type=None, target_modules="all-linear")
    tuned.save_pretrained(tmp_path / "adapter")
    engine = make_engine(model, adapters={"all": tmp_path / "adapter"})
    assert tiny.distance(engine.generate(tiny.tokens(30), adapter="all", **tiny.SCORED), tuned) < 1e-3


def test_a_model_that_looks_ahead_is_refused_whatever_its_config_says(make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "_is_encoder", lambda config: False)
    with pytest.raises(LorakitError, match="a token's logits depend on the tokens after it"):
        make_engine(tiny_types.make_model(tmp_path, "bert", is_decoder=False), dtype="bfloat16")


def test_a_family_with_a_kernel_of_one_has_no_state_to_keep(make_engine, tmp_path):
    model = tiny_types.make_model(tmp_path, "lfm2", conv_L_cache=1)
    tiny.assert_equals_peft(make_engine(model).generate(tiny.tokens(20), **tiny.SCORED), model)
