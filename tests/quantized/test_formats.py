"""Each format against what its own library gave, and files that must be refused."""

import json
import re

import pytest
import tiny
import torch
from quantized_samples import ADAPTERS, FORMATS, distance
from safetensors.torch import load_file, save_file

from lorakit import Request
from lorakit.base.errors import ModelError, OptionError

WEIGHTS = "model.safetensors"
DOWN = "model.layers.0.mlp.down_proj"
STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize("name", [*FORMATS, "full"])
def test_it_gives_the_answers_of_its_library(make_engine, sample, backend, name):
    quantize = "nf4" if name == "full" else None
    engine = make_engine(sample(name), adapters=ADAPTERS, dtype="float32", backend=backend, quantize=quantize)
    distances = {adapter: distance(engine, name, adapter) for adapter in [None, *ADAPTERS]}
    assert max(distances.values()) < 1e-4, distances


def test_the_full_model_is_far_from_all_of_them(make_engine, sample):
    engine = make_engine(sample("full"), dtype="float32")
    assert min(distance(engine, name) for name in FORMATS) > 5e-3


@pytest.mark.parametrize("name", ["nf4-mixed", "gptq-4-act-order", "fp8-block"])
def test_the_type_follows_the_modules_left_whole_and_the_rest_stays_narrow(make_engine, sample, name):
    engine = make_engine(sample(name), backend="reference")
    assert engine.stats()["dtype"] == "bfloat16"
    assert distance(engine, name) < 0.1
    table = 2 * 300 * 64
    full = make_engine(sample("full"), backend="reference")
    assert engine.stats()["weight_bytes"] - table < 0.6 * (full.stats()["weight_bytes"] - table)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["nf4-mixed", "gptq-4-act-order", "compressed-mixed"])
def test_the_bits_are_the_same_in_any_batch(make_engine, sample, compiled, name, dtype):
    engine = make_engine(sample(name), adapters=ADAPTERS, dtype=dtype, max_batch_tokens=23, prefix_caching=False)
    names = [None, *ADAPTERS]
    prompts = [tiny.tokens(5 + 9 * index, index) for index in range(len(names))]
    requests = [Request(prompt, adapter=adapter) for prompt, adapter in zip(prompts, names, strict=True)]
    together = engine.generate(requests, **tiny.SCORED)
    for prompt, adapter, completion in zip(prompts, names, together, strict=True):
        assert tiny.essence(engine.generate(prompt, adapter=adapter, **tiny.SCORED)) == tiny.essence(completion)


def test_compressed_tensors_with_act_order_equals_the_same_gptq(make_engine, scratch_sample):
    """Versions before 0.21 wrote `weight_g_idx`. GPTQ's second version has the same words, transposed."""
    folder = scratch_sample("gptq-8-v2")
    leaves = {"qweight": "weight_packed", "scales": "weight_scale", "qzeros": "weight_zero_point"}

    def convert(tensors):
        for module in [key.removesuffix("g_idx") for key in tensors if key.endswith("g_idx")]:
            tensors |= {module + new: tensors.pop(module + old).T.contiguous() for old, new in leaves.items()}
            tensors[f"{module}weight_scale"] = tensors[f"{module}weight_scale"].float()
            tensors[f"{module}weight_g_idx"] = groups = tensors.pop(f"{module}g_idx")
            tensors[f"{module}weight_shape"] = torch.tensor([len(tensors[f"{module}weight_scale"]), len(groups)])
        return tensors

    tiny.edit_tensors(folder / WEIGHTS, convert)
    weights = {"num_bits": 8, "group_size": 32, "symmetric": False, "actorder": "group"}
    tiny.edit_json(folder / "config.json", quantization_config=compressed(weights))
    assert distance(make_engine(folder, dtype="float32"), "gptq-8-v2") < 1e-4


def test_w8a8_computes_with_its_weights_alone(make_engine, scratch_sample):
    """It has W8A16's codes, as signed bytes and not in words."""
    folder = scratch_sample("w8a16")

    def convert(tensors):
        for module in [key.removesuffix("weight_shape") for key in tensors if key.endswith("weight_shape")]:
            del tensors[f"{module}weight_shape"]
            codes = tensors.pop(f"{module}weight_packed").view(torch.uint8)
            tensors[f"{module}weight"] = (codes.int() - 128).to(torch.int8)
            tensors[f"{module}input_scale"] = torch.ones(1)
        return tensors

    tiny.edit_tensors(folder / WEIGHTS, convert)
    settings = compressed({"num_bits": 8, "strategy": "channel"}, format="int-quantized")
    settings["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "strategy": "tensor"}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    assert distance(make_engine(folder, dtype="float32"), "w8a16") < 1e-4


def test_a_full_model_does_not_pass_for_the_quantised_one_that_its_config_names(make_engine, scratch_sample):
    folder = scratch_sample("full")
    for settings in ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {"quant_method": "awq"}):
        tiny.edit_json(folder / "config.json", quantization_config=settings)
        with pytest.raises(ModelError, match=r"_proj\.weight is not quantised, nor is any other"):
            make_engine(folder)
    only_cache = compressed(None, kv_cache_scheme={"num_bits": 8, "type": "float"})
    tiny.edit_json(folder / "config.json", quantization_config=only_cache)
    assert make_engine(folder).stats()["quantization"] == "compressed-tensors"


@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_symmetric_gptq_is_read_right_under_the_other_versions_label(make_engine, scratch_sample, label):
    folder = scratch_sample("gptq-4-symmetric")
    mislabel_gptq(folder, label)
    assert distance(make_engine(folder, dtype="float32"), "gptq-4-symmetric") < 1e-4


@pytest.mark.parametrize(("label", "true_layout"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_other_gptq_is_refused_under_the_other_versions_label(make_engine, scratch_sample, label, true_layout):
    folder = scratch_sample("gptq-4-act-order")
    mislabel_gptq(folder, label)
    with pytest.raises(ModelError, match=f'qzeros is one step off. Set checkpoint_format to "{true_layout}"'):
        make_engine(folder)


def mislabel_gptq(folder, label):
    """A 4-bit sample of the first version gets this label, and the zero points of the other."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | {"checkpoint_format": label})
    if label == "gptq":
        tiny.edit_tensors(
            folder / "model.safetensors",
            lambda tensors: {key: each + 0x1111_1111 if "qzeros" in key else each for key, each in tensors.items()},
        )


def test_gptq_with_other_sizes_for_some_modules(make_engine, scratch_sample):
    folder = scratch_sample("gptq-4-act-order")
    edit_settings(folder, bits=8, group_size=128, dynamic={"+:.*": {"bits": 4, "group_size": 32}})
    assert distance(make_engine(folder, dtype="float32"), "gptq-4-act-order") < 1e-4


def compressed(weights, **settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **settings}


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "quark"}, "quark"),
        ({"bits": 4}, "a method that its config does not name"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "GPTQ and a group_size of 0"),
        ({"quant_method": "awq", "version": "GEMV", "group_size": 128}, "AWQ in the gemv layout"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "FP8 in blocks of [128]"),
        (compressed({"num_bits": 4, "type": "float"}, format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed({"num_bits": 3}), "int in 3 bits"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed({}, transform_config={"config_groups": {"u": {}}}), "rotations"),
    ],
)
def test_another_format_is_refused_by_name_before_its_weights(make_engine, scratch_sample, settings, name):
    folder = scratch_sample("full")
    (folder / WEIGHTS).unlink()
    tiny.edit_json(folder / "config.json", quantization_config=settings, _name_or_path="team/wide")
    with pytest.raises(ModelError, match=rf"{re.escape(name)}.*the full model \(team/wide\)"):
        make_engine(folder)


def test_the_card_names_the_full_model(make_engine, scratch_sample):
    folder = scratch_sample("full")
    tiny.edit_json(folder / "config.json", quantization={"bits": 4, "group_size": 64})
    (folder / "README.md").write_text("---\nbase_model:\n- team/wide\n---\n")
    with pytest.raises(ModelError, match=r"with mlx.*team/wide"):
        make_engine(folder)
    (folder / "README.md").write_text("---\nbase_model: [\n---\n")
    with pytest.raises(ModelError, match="Use the full model, with"):
        make_engine(folder)


@pytest.mark.parametrize(("name", "quantize"), [("nf4", "int8"), ("awq", "nf4"), ("fp4", "nf4")])
def test_a_quantised_model_is_not_quantised_again(make_engine, sample, name, quantize):
    with pytest.raises(OptionError, match="quantised already"):
        make_engine(sample(name), quantize=quantize)


def damages(tensor):
    yield None
    yield tensor.flatten()[1:].clone()
    yield tensor.float().double()
    if tensor.is_floating_point():
        yield torch.full(tensor.shape, torch.nan).to(tensor.dtype)


@pytest.mark.parametrize("name", ["nf4", "fp4", "gptq-4-act-order", "awq", "w4a16-asymmetric", "fp8-block"])
def test_each_damaged_tensor_is_named(make_engine, scratch_sample, name):
    folder = scratch_sample(name)
    whole = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    for key in [key for key in whole if key.startswith(DOWN)]:
        for damaged in damages(whole[key]):
            tensors = {each: tensor for each, tensor in (whole | {key: damaged}).items() if tensor is not None}
            save_file(tensors, folder / WEIGHTS)
            with pytest.raises(ModelError, match=re.escape(key.removesuffix("fp4"))):
                make_engine(folder, backend="reference")


def with_state(**changes):
    def edit(state):
        return torch.tensor(list(json.dumps(json.loads(bytes(state)) | changes).encode()), dtype=torch.uint8)

    return edit


@pytest.mark.parametrize(
    ("name", "leaf", "edit", "problem"),
    [
        ("nf4", STATE, with_state(shape=[96, 64]), "gives the shape"),
        ("nf4", STATE, with_state(blocksize=0), "0 for its blocksize"),
        ("nf4", STATE, with_state(quant_type="fp4"), "'fp4' for its quant_type"),
        ("nf4", STATE, with_state(nested_offset=None), "None for its nested_offset"),
        ("nf4", "weight.quant_map", lambda table: -table, "is not the table of NF4"),
        ("fp4", "weight.absmax", lambda sizes: -sizes, "holds a negative size"),
        ("gptq-4-act-order", "g_idx", lambda groups: groups + 1, "does not put the inputs in groups"),
        ("w4a16", "weight_shape", lambda shape: shape - 1, "is .63, 95."),
    ],
)
def test_inconsistent_values_are_named(make_engine, scratch_sample, name, leaf, edit, problem):
    folder = scratch_sample(name)
    key = f"{DOWN}.{leaf}"
    tiny.edit_tensors(folder / WEIGHTS, lambda tensors: tensors | {key: edit(tensors[key])})
    with pytest.raises(ModelError, match=f"{key} (has )?{problem}"):
        make_engine(folder)


@pytest.mark.parametrize("name", ["nf4", "awq", "w4a16", "fp8-block"])
@pytest.mark.parametrize("settings", [None, {"quant_method": "gptq", "bits": 4, "group_size": 32}])
def test_files_in_another_format_than_the_config_names_are_refused(make_engine, scratch_sample, name, settings):
    folder = scratch_sample(name)
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ModelError, match=r"model\.layers\.0\.self_attn\.q_proj"):
        make_engine(folder)
