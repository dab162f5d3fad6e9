import json
import os

import pytest
import tiny
import torch

from lorakit import LorakitError

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def answer(engine, name):
    return tiny.essence(engine.generate(tiny.TEXT, adapter=name, **tiny.SCORED))


@pytest.mark.parametrize(
    "config",
    [
        *({"target_modules": [name]} for name in tiny.PROJECTIONS),
        {"r": 1},
        {"r": 130},
        {"r": 9, "use_rslora": True},
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
        {"layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 7, r"layers\.0\.mlp\..*": 2}, "alpha_pattern": {"0.self_attn.v_proj": 30}},
        {"use_rslora": True, "rank_pattern": {"[qo]_proj": 2, "o_proj": 16}},
    ],
    ids=str,
)
def test_lora_shapes_equal_peft(engine, model, tmp_path, config):
    adapter = tiny.make_adapter(model, tmp_path, **config)
    engine.load_adapter("a", adapter)
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, adapter)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_files_equal_peft(engine, model, scratch_adapter, dtype):
    tiny.edit_tensors(scratch_adapter / WEIGHTS, lambda tensors: {key: tensors[key].to(dtype) for key in tensors})
    engine.load_adapter("a", scratch_adapter)
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, scratch_adapter)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.", "_orig_mod.base_model."),
        ("model.layers", "_orig_mod.model.layers"),
        ("base_model.", "module._orig_mod.base_model."),
        ("base_model.", "_forward_module.policy.base_model."),
        (".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
        (".weight", ".default._fsdp_wrapped_module.weight"),
        (".weight", ".default.weight"),
        ("model.model.layers", "model.model.language_model.layers"),
        ("model.model.layers", "model.language_model.model.layers"),
        ("model.model.layers", "model.layers"),
    ],
)
def test_decorated_keys_read_as_the_clean_adapter(engine, scratch_adapter, old, new):
    tiny.edit_tensors(
        scratch_adapter / WEIGHTS, lambda tensors: {key.replace(old, new): tensors[key] for key in tensors}
    )
    engine.load_adapter("a", scratch_adapter)
    assert answer(engine, "a") == answer(engine, "plain")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(engine, scratch_adapter, encoding):
    text = json.dumps(json.loads((scratch_adapter / CONFIG).read_text()), indent=2)
    (scratch_adapter / CONFIG).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    engine.load_adapter("a", scratch_adapter)
    assert answer(engine, "a") == answer(engine, "plain")


def test_empty_unknown_fields_pass(engine, scratch_adapter):
    tiny.edit_json(scratch_adapter / CONFIG, future_flag=False, future_config=None, future_list=[])
    engine.load_adapter("a", scratch_adapter)
    assert answer(engine, "a") == answer(engine, "plain")


def test_set_unknown_fields_pass_only_when_allowed(make_engine, engine, scratch_adapter):
    tiny.edit_json(scratch_adapter / CONFIG, future_flag=True)
    assert_refused(engine, scratch_adapter, "allow_unknown_fields=True")
    lenient = make_engine(adapters={"a": scratch_adapter}, allow_unknown_fields=True)
    assert answer(lenient, "a") == answer(engine, "plain")


def test_sizes_beyond_the_limits_are_refused_unread(engine, scratch_adapter):
    with (scratch_adapter / WEIGHTS).open("r+b") as file:
        file.write((17 * 2**20).to_bytes(8, "little"))
        file.truncate(18 * 2**20)
    assert_refused(engine, scratch_adapter, "header over the limit of 16 MiB")
    os.truncate(scratch_adapter / WEIGHTS, 33 * 2**30)  # sparse
    assert_refused(engine, scratch_adapter, "over the limit of 32768 MiB")
    (scratch_adapter / WEIGHTS).unlink()


def assert_refused(engine, source, message):
    """And the version that was loaded goes on serving."""
    before = answer(engine, "plain")
    with pytest.raises(LorakitError, match=message):
        engine.load_adapter("plain", source)
    assert answer(engine, "plain") == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"use_qalora": True}, "use_qalora"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": "experts"}, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "base that LoftQ saved"),
        ({"future_flag": True}, "future_flag"),
        ({"r": 5}, "config from another run"),
        ({"r": 5000}, "at most 4096"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"trainable_token_indices": [3]}, "no tensor holds"),
        ({"arrow_config": {"top_k": 1}}, "arrow_config"),
        ({"r": 0}, "r must be at least 1"),
        ({"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "regex"),
    ],
)
def test_a_config_with_other_mathematics_is_refused_by_name(engine, scratch_adapter, changes, message):
    tiny.edit_json(scratch_adapter / CONFIG, **changes)
    assert_refused(engine, scratch_adapter, message)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (QUERY.replace("layers.0", "layers.9") + ".lora_A.weight", torch.ones(4, 72), "layers.9"),
        (f"{QUERY}.mystery", torch.ones(72), "q_proj.mystery"),
        (f"{QUERY}.lora_A.other.weight", torch.ones(4, 72), "the same weight"),
        (f"{QUERY}.lora_B.weight", None, "q_proj.lora_A.weight has no lora_B"),
        (f"{QUERY}.lora_A.weight", torch.ones(4, 71), r"q_proj.lora_A.weight has shape \[4, 71\]"),
        (f"{QUERY}.lora_B.weight", torch.ones(72), "q_proj.lora_B.weight has shape"),
        (f"{QUERY}.lora_B.weight", torch.full((72, 4), torch.nan), "q_proj.lora_B.weight holds NaN"),
        (f"{QUERY}.lora_B.weight", torch.ones(72, 4, dtype=torch.int8), "int8"),
    ],
)
def test_a_bad_tensor_is_named(engine, scratch_adapter, key, tensor, message):
    def edit(tensors):
        return {name: value for name, value in (tensors | {key: tensor}).items() if value is not None}

    tiny.edit_tensors(scratch_adapter / WEIGHTS, edit)
    assert_refused(engine, scratch_adapter, message)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda data: b"", "is empty"),
        (WEIGHTS, lambda data: data[: len(data) // 2], "half-written"),
        (WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (WEIGHTS, lambda data: (2).to_bytes(8, "little") + b"{}", "no tensors"),
        (WEIGHTS, None, f"no {WEIGHTS}"),
        (CONFIG, lambda data: data[:20], "cannot be read as JSON"),
        (CONFIG, lambda data: b"[]", "no JSON object"),
        (CONFIG, None, f"no {CONFIG}"),
    ],
)
def test_a_damaged_file_says_which_and_how(engine, scratch_adapter, name, damage, message):
    path = scratch_adapter / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_refused(engine, scratch_adapter, message)
