"""Adapters that were trained through another class than the one that is served."""

import json
import shutil

import pytest
import tiny
import transformers as hf
from tiny_vision import scored

from lorakit import LorakitError

# Each names whole modules, as its own class calls them.
TEXT_CLASS = {
    "target_modules": r"model\.layers\.\d\.\w+\.(q|up)_proj",
    "rank_pattern": {"model.layers.1.mlp.up_proj": 2},
}
WHOLE_CLASS = {"target_modules": r".*language_model.*(q|up)_proj", "alpha_pattern": {"language_model.*q_proj": 20}}


@pytest.fixture(scope="module")
def gemma(vision_models, tmp_path_factory):
    """The whole model, its language model alone, and an adapter that was trained through each."""
    whole, folder = vision_models("gemma3"), tmp_path_factory.mktemp("classes")
    source = whole.oracle()
    source.config.text_config.final_logit_softcapping = None  # which only the text class applies
    alone = hf.Gemma3ForCausalLM(source.config.text_config)
    alone.model.load_state_dict(source.model.language_model.state_dict())
    alone.save_pretrained(folder / "alone")
    whole.processor.tokenizer.save_pretrained(folder / "alone")
    of_text = tiny.make_adapter(folder / "alone", folder / "of_text", modules_to_save=["norm"], **TEXT_CLASS)
    return whole, folder / "alone", of_text, whole.make_adapter(folder / "of_whole", **WHOLE_CLASS)


def test_an_adapter_fits_either_class(gemma, make_engine):
    whole, alone, of_text, of_whole = gemma
    for folder in (whole.folder, alone):
        engine = make_engine(folder)
        for adapter, tuned in ((of_text, tiny.oracle(alone, of_text)), (of_whole, whole.oracle(of_whole))):
            for source in (adapter, tuned):
                engine.load_adapter("it", source)
                assert tiny.distance(engine.generate(tiny.TEXT, adapter="it", **scored(whole)), tuned) < 1e-3


def test_verify_and_merge_take_an_adapter_of_the_other_class(gemma, make_engine, run, tmp_path):
    whole, alone, of_text, of_whole = gemma
    cases = (whole.folder, of_text, tiny.oracle(alone, of_text)), (alone, of_whole, whole.oracle(of_whole))
    for index, (folder, adapter, tuned) in enumerate(cases):
        arguments = [adapter, "--model", folder]
        report = json.loads(run("adapters", "verify", *arguments, "--json").out)
        assert report["ok"], report
        merged = tmp_path / str(index)
        assert run("adapters", "merge", *arguments, merged).code == 0
        assert tiny.distance(make_engine(merged).generate(tiny.TEXT, **scored(whole)), tuned) < 1e-3


def test_a_tower_is_not_dropped_for_a_model_that_never_had_one(gemma, make_engine):
    whole, alone, *_ = gemma
    with pytest.raises(LorakitError, match="matches no module"):
        make_engine(alone).load_adapter("it", whole.adapters["everywhere"])


def test_a_language_model_may_keep_the_keys_of_the_whole(gemma, make_engine, tmp_path):
    whole, alone, *_ = gemma
    folder = shutil.copytree(alone, tmp_path / "model")
    tiny.edit_tensors(
        folder / "model.safetensors",
        lambda saved: {key.replace("model.", "model.language_model.", 1): saved[key] for key in saved},
    )
    assert tiny.distance(make_engine(folder).generate(tiny.TEXT, **scored(whole)), tiny.oracle(alone)) < 1e-3
