"""One of each kind of fault that fuzzing has found in reading a config.json."""

import json
import shutil

import pytest

from lorakit.base.errors import ModelError

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}


def with_changes(source, folder, changes, part=None):
    path = shutil.copytree(source, folder / "model") / "config.json"
    fields = json.loads(path.read_text())
    (fields[part] if part else fields).update(changes)
    path.write_text(json.dumps(fields))
    return path.parent


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": [0]}, r"architectures must be a list of names, not \[0\]"),
        ({"num_hidden_layers": 2**31}, "num_hidden_layers must be at most 1024"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a whole number from 1 to 1024, not 0"),
        ({"head_dim": -12}, "head_dim must be a whole number"),
        ({"hidden_size": "72"}, "'hidden_size' expected int, got str"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps must be a number from 0"),
        ({"model_type": "granitemoe", "logits_scaling": None}, "logits_scaling must be a number"),
        ({"model_type": "mistral", "sliding_window": 2**63}, "sliding_window must be a whole number"),
        ({"model_type": "gemma2", "sliding_window": None}, "sliding_attention layers, but no sliding_window"),
        ({"rope_parameters": YARN | {"rope_theta": -1}}, "rope_theta must be a number from 2"),
        ({"rope_parameters": YARN | {"partial_rotary_factor": 7}}, "partial_rotary_factor must be a number"),
        ({"rope_parameters": YARN | {"beta_fast": -1.0}}, "rope_parameters .* cannot be used"),
        ({"rope_parameters": YARN | {"attention_factor": 1e39}}, "rope_parameters .* too large"),
        ({"hidden_act": "relu", "intermediate_size": 10**6}, r"for 432,\d+,\d+ parameters, but its files hold"),
    ],
)
def test_an_impossible_value_is_named(make_engine, model, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        make_engine(with_changes(model, tmp_path, changes))


def test_a_tower_that_transformers_cannot_build_is_refused(make_engine, tiled, tmp_path):
    with pytest.raises(ModelError, match=r"vision tower .* cannot be built .*'unknown'"):
        make_engine(with_changes(tiled.folder, tmp_path, {"hidden_act": "unknown"}, "vision_config"))


@pytest.mark.parametrize("token", [-1, None, 10**40])
def test_an_impossible_image_token_is_refused(make_engine, vision_models, tmp_path, token):
    with pytest.raises(ModelError, match=f"lacks the image token {token}"):
        make_engine(with_changes(vision_models("gemma3").folder, tmp_path, {"boi_token_index": token}))


def test_a_vision_model_that_unties_its_head_must_store_one(make_engine, vision_models, tmp_path):
    # Its language model's config still says that the head is tied, but transformers would make a random one.
    with pytest.raises(ModelError, match="lm_head"):
        make_engine(with_changes(vision_models("gemma3").folder, tmp_path, {"tie_word_embeddings": False}))


def test_labels_and_empty_fields_of_other_models_are_no_fault(make_engine, model, tmp_path):
    changes = {"id2label": {"0": "depth"}, "label2id": {"depth": 0}, "logits_scaling": None}
    assert make_engine(with_changes(model, tmp_path, changes)).generate("Hello", max_tokens=1).token_ids
