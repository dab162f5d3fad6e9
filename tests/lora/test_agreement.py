"""A config that disagrees with its tensors gives PEFT's answer, or a refusal that names the module."""

import pytest
import tiny
import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import load_file

from lorakit import LorakitError
from lorakit.lora.targeting import Targeting

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
TABLES = ["embed_tokens", "lm_head"]


def drop_tensors(folder, word):
    tiny.edit_tensors(folder / WEIGHTS, lambda tensors: {key: tensors[key] for key in tensors if word not in key})


def assert_refused(engine, folder, message):
    with pytest.raises(LorakitError, match=message):
        engine.load_adapter("a", folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": [name for name in tiny.PROJECTIONS if name != "v_proj"]}, "v_proj, but .* target_modules"),
        ({"target_modules": r".*self_attn\..*"}, "mlp.* target_modules"),
        ({"target_modules": None}, "target_modules"),
        ({"exclude_modules": ["up_proj"]}, "up_proj, but .* exclude_modules"),
        ({"layers_to_transform": [0]}, r"layers\.1\..* layers_to_transform"),
        ({"modules_to_save": ["mlp"]}, "mlp.* modules_to_save leaves that module out"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save includes lm_head, but no tensor"),
        ({"modules_to_save": ["input_layernorm"]}, "modules_to_save includes .*input_layernorm"),
        ({"target_modules": [*tiny.PROJECTIONS, "lm_head"], "init_lora_weights": False}, "lm_head.*random"),
    ],
    ids=str,
)
def test_a_disagreement_is_refused_by_name(engine, scratch_adapter, changes, message):
    tiny.edit_json(scratch_adapter / CONFIG, **changes)
    assert_refused(engine, scratch_adapter, message)


def test_what_peft_passes_over_gives_its_answer(engine, model, scratch_adapter):
    drop_tensors(scratch_adapter, "layers.1.mlp")
    notes = {"unsloth_training_method": "lora", "unsloth_load_in_4bit": False}
    tiny.edit_json(scratch_adapter / CONFIG, target_modules="all-linear", modules_to_save=["score"], **notes)
    engine.load_adapter("a", scratch_adapter)
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, scratch_adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "proj", "1.mlp.up_proj"]},
        {"target_modules": r".*\.(q|v)_proj", "exclude_modules": r".*\.0\..*"},
        {"target_modules": ["q_proj", "embed_tokens", "model.layers.0.mlp.up_proj"], "layers_to_transform": 1},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": ["h", "layers"]},
        {"target_modules": ["v_proj"], "layers_to_transform": [], "exclude_modules": ["0.self_attn.v_proj"]},
    ],
    ids=str,
)
def test_targets_are_chosen_as_peft_chooses_them(adapters, settings):
    keys = load_file(adapters["plain"] / WEIGHTS)
    names = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys} | {"model.embed_tokens"}
    targeting = Targeting.parse(settings)
    ours = {name for name in names if targeting.setting_against(name, name, is_table=False) is None}
    assert ours == {name for name in names if check_target_module_exists(LoraConfig(**settings), name)} != set()


def test_tied_tables_must_agree_with_the_config(make_engine, tmp_path):
    model = tiny.make_model(tmp_path / "model", tie_word_embeddings=True)
    engine = make_engine(model)
    apart = tiny.make_adapter(model, tmp_path / "apart", modules_to_save=TABLES)
    tiny.edit_json(apart / CONFIG, modules_to_save=None)
    assert_refused(engine, apart, "add both to modules_to_save")
    together = tiny.make_adapter(model, tmp_path / "tied", target_modules=["embed_tokens"], ensure_weight_tying=True)
    drop_tensors(together, "lm_head")
    assert_refused(engine, together, "no tensors for lm_head")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["wte"]}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["wte"]}),
        ("llama", {"target_modules": r".*\.embed_tokens"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*own layers")
def test_tables_that_peft_does_not_tie_need_no_twin(make_engine, tmp_path, family, settings):
    model = tiny.make_model(tmp_path / "model", family, tie_word_embeddings=True)
    adapter = tiny.make_adapter(model, tmp_path / "a", ensure_weight_tying=True, **settings)
    engine = make_engine(model, adapters={"a": adapter})
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, adapter)


@pytest.mark.filterwarnings("ignore:.*own layers")
def test_a_tied_head_that_peft_would_drop_on_loading_is_refused(make_engine, tmp_path):
    """PEFT saves this config with `wte` in the place of `lm_head`, and does not tie a table of that name again."""
    model = tiny.make_model(tmp_path / "model", "gpt2", tie_word_embeddings=True)
    adapter = tiny.make_adapter(model, tmp_path / "a", ensure_weight_tying=True, target_modules=["lm_head"])
    assert_refused(make_engine(model), adapter, "LoRA tensors for lm_head")


def test_a_whole_weight_for_a_target_of_lora_is_refused(engine, model, tmp_path):
    tiny.make_adapter(model, tmp_path, target_modules=["q_proj"], modules_to_save=["lm_head"])
    tiny.edit_json(tmp_path / CONFIG, target_modules=["q_proj", "lm_head"], modules_to_save=None)
    assert_refused(engine, tmp_path, "whole weight for lm_head")


def test_trainable_tokens_need_rows_in_each_table_that_is_named(engine, model, tmp_path):
    tiny.make_adapter(model, tmp_path, trainable_token_indices={"embed_tokens": [5], "lm_head": [7]})
    drop_tensors(tmp_path, "lm_head")
    assert_refused(engine, tmp_path, "names lm_head, but no tensor")


@pytest.mark.parametrize(
    ("shard", "message"), [(lambda tensor: torch.zeros(0), "is empty.*ZeRO-3"), (torch.flatten, "piece of a sharded")]
)
def test_weights_that_were_not_gathered_name_that_cause(engine, scratch_adapter, shard, message):
    tiny.edit_tensors(scratch_adapter / WEIGHTS, lambda tensors: {key: shard(tensors[key]) for key in tensors})
    assert_refused(engine, scratch_adapter, message)
