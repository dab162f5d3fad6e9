"""Adapters on experts and routers, in each layout that PEFT has written."""

import copy
from contextlib import nullcontext

import pytest
import tiny
import torch
from expert_adapters import PREFIX, STACKS, by_module, by_stack, holders, save_adapter

from lorakit.base.errors import AdapterError
from lorakit.export.gguf_adapter import write_gguf
from lorakit.export.merge import merge
from lorakit.lora.conversion import convert
from lorakit.lora.description import describe
from lorakit.lora.source import open_source

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:peft"),
]
PROMPT = tiny.tokens(24)
BOTH = ["gate_up_proj", "down_proj"]


def answer(engine, source):
    engine.load_adapter("it", source)
    return engine.generate(PROMPT, adapter="it", **tiny.SCORED)


def assert_equals(completion, model, base):
    assert tiny.distance(completion, model) < 1e-3
    assert tiny.distance(completion, tiny.oracle(base)) > 0.05


def on_stacks(*parameters, **config):
    return {"target_modules": [], "target_parameters": list(parameters)} | config


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", on_stacks("gate_up_proj", init_lora_weights=False)),
        ("qwen3_moe", on_stacks("2.mlp.experts.down_proj", "0.mlp.experts.gate_up_proj", "q_proj.weight")),
        ("qwen3_moe", on_stacks("gate.weight", rank_pattern={"gate.weight": 3}, alpha_pattern={"gate": 99})),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["mlp.gate"]}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        ("gpt_oss", on_stacks(*STACKS, "router.weight", bias="all")),
        ("gpt_oss", {"target_modules": "all-linear", "modules_to_save": ["mlp.router", "0.mlp.experts"]}),
        ("granitemoe", on_stacks(*STACKS, rank_pattern={"down_proj": 7}, alpha_pattern={r"1\..*gate_up_proj": 3})),
        ("granitemoe", {"target_parameters": ["experts.gate_up_proj", "router.weight"], "init_lora_weights": False}),
    ],
    ids=str,
)
def test_what_peft_writes_equals_peft(base_of, engine_of, tmp_path, model_type, config):
    base = base_of(model_type)
    tuned = tiny.make_tuned(base, **copy.deepcopy(config))
    tuned.save_pretrained(tmp_path / "saved")
    completion = answer(engine_of(model_type), tmp_path / "saved")
    assert_equals(completion, tuned, base)

    convert(open_source(tmp_path / "saved"), tmp_path / "converted")
    assert tiny.distance(completion, tiny.oracle(base, tmp_path / "converted")) < 1e-3
    assert tiny.essence(answer(engine_of(model_type), tuned)) == tiny.essence(completion)


@pytest.mark.parametrize(
    ("inner_first", "a_axis", "peft_version"),
    [
        (BOTH, 1, "0.18.1"),
        (BOTH, 1, None),
        (BOTH[:1], 1, "0.19.0"),
        (BOTH[:1], 2, "0.19.1"),
        (BOTH[:1], 2, None),
        (BOTH[::-1], 2, "0.22.0"),
        (BOTH[::-1], 1, "0.18.2.dev0"),
    ],
)
def test_other_versions_and_nestings_act_as_trained(base_of, engine_of, tmp_path, inner_first, a_axis, peft_version):
    merged = tiny.oracle(base_of("granitemoe"))
    tensors = by_stack(merged, inner_first, a_axis)
    save_adapter(tmp_path, tensors, **on_stacks(*inner_first), peft_version=peft_version)
    assert_equals(answer(engine_of("granitemoe"), tmp_path), merged, base_of("granitemoe"))


@pytest.mark.parametrize(("a_axis", "peft_version"), [(1, "0.18.0"), (2, "0.19.0"), (1, "0.19.1")])
def test_gpt_oss_had_its_own_history(base_of, engine_of, tmp_path, a_axis, peft_version):
    merged = tiny.oracle(base_of("gpt_oss"))
    save_adapter(tmp_path, by_stack(merged, ["down_proj"], a_axis), **on_stacks("down_proj"), peft_version=peft_version)
    assert_equals(answer(engine_of("gpt_oss"), tmp_path), merged, base_of("gpt_oss"))


def test_granites_older_names(base_of, engine_of, tmp_path):
    merged = tiny.oracle(base_of("granitemoe"))
    tensors = by_stack(merged, ["gate_up_proj"], a_axis=1)
    tensors = {key.replace(".experts.", ".input_linear."): tensor for key, tensor in tensors.items()}
    save_adapter(tmp_path, tensors, **on_stacks("input_linear.weight"))
    with pytest.raises(AdapterError, match="Add peft_version"):
        answer(engine_of("granitemoe"), tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", peft_version="0.17.1")
    assert_equals(answer(engine_of("granitemoe"), tmp_path), merged, base_of("granitemoe"))


def test_mixtrals_modules_equal_peft(base_of, engine_of, tmp_path):
    base = base_of("mixtral")
    tensors = by_module(tiny.oracle(base), leaves=("w1", "w3", "w2"))
    for layer in range(2):
        tensors[f"{PREFIX}model.layers.{layer}.mlp.gate.lora_A.weight"] = 0.1 * torch.randn(4, 72)
        tensors[f"{PREFIX}model.layers.{layer}.mlp.gate.lora_B.weight"] = 0.1 * torch.randn(4, 4)
    tensors = {key.replace(".mlp.", ".block_sparse_moe."): tensor for key, tensor in tensors.items()}
    save_adapter(tmp_path, tensors, target_modules=["w1", "w2", "w3", "gate"])
    tiny.assert_equals_peft(answer(engine_of("mixtral"), tmp_path), base, tmp_path)


@pytest.mark.parametrize(
    ("made", "config"),
    [
        ({"experts": [1, 3], "leaves": (None, "up_proj", "down_proj")}, {}),
        (
            {"scales": {"gate_proj": 4, "up_proj": 1, "down_proj": 4}},
            {"use_rslora": True, "alpha_pattern": {"up_proj": 2}},
        ),
        ({"dora": True}, {"use_dora": True}),
    ],
    ids=["some", "scales", "dora"],
)
def test_modules_act_as_trained_where_peft_no_longer_can(base_of, engine_of, tmp_path, made, config):
    merged = tiny.oracle(base_of("qwen3_moe"))
    save_adapter(tmp_path, by_module(merged, **made), target_modules=tiny.PROJECTIONS, **config)
    assert_equals(answer(engine_of("qwen3_moe"), tmp_path), merged, base_of("qwen3_moe"))


def test_a_blend_of_both_layouts_is_their_weighted_sum(base_of, engine_of, tmp_path):
    merged = tiny.oracle(base_of("qwen3_moe"))
    # Each is merged at a scale of 2.
    modules = save_adapter(tmp_path / "modules", by_module(merged), target_modules=tiny.PROJECTIONS, lora_alpha=16)
    stacks = save_adapter(tmp_path / "stacks", by_stack(merged, BOTH, 2), **on_stacks(*STACKS), lora_alpha=-4)
    engine = engine_of("qwen3_moe")
    engine.load_adapter("modules", modules)
    engine.load_adapter("stacks", stacks)
    completion = engine.generate(PROMPT, adapter={"modules": 0.5, "stacks": -2.0}, **tiny.SCORED)
    assert_equals(completion, merged, base_of("qwen3_moe"))


def test_a_live_model_brings_its_changed_experts_and_acts_once_when_merged(base_of, engine_of):
    base = base_of("granitemoe")
    tuned = tiny.make_tuned(base, **on_stacks(*STACKS))
    tuned.merge_adapter()
    assert_equals(answer(engine_of("granitemoe"), tuned), tuned, base)

    tuned = tiny.make_tuned(base, **on_stacks(*STACKS))
    before = answer(engine_of("granitemoe"), tuned)
    _, wrapper = holders(tuned)[0]
    wrapper.get_base_layer().down_proj.data[2:].mul_(-3)  # which leaves no mark on the tensor
    assert tiny.distance(before, tuned) > 0.05
    assert_equals(answer(engine_of("granitemoe"), tuned), tuned, base)


def test_inspect_names_the_parameters_and_sums_over_experts(base_of, tmp_path):
    base = tiny.oracle(base_of("mixtral"))
    for name, make, config in [
        ("stacks", lambda model: by_stack(model, BOTH, 2), on_stacks(*STACKS)),
        ("modules", lambda model: by_module(model, (None, None, "down_proj")), {"target_modules": ["down_proj"]}),
    ]:
        merged = copy.deepcopy(base)
        description = describe(open_source(save_adapter(tmp_path / name, make(merged), **config)), None, False)
        change = holders(merged)[1][1].down_proj - holders(base)[1][1].down_proj
        assert description["update_norms"]["1"]["mlp.experts.down_proj"] == pytest.approx(change.norm().item(), 1e-4)
        assert description["ranks"] == [4]
        assert description["targets"] == (sorted(BOTH) if name == "stacks" else ["down_proj"])


def without(word):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if word not in key}


def adding(key, *shape):
    return lambda tensors: tensors | {f"{PREFIX}model.layers.0.mlp.experts.{key}": torch.ones(shape)}


def with_a_module(tensors):
    return adding("1.down_proj.lora_B.weight", 72, 4)(adding("1.down_proj.lora_A.weight", 4, 40)(tensors))


@pytest.mark.parametrize(
    ("edit", "config", "message"),
    [
        (dict, {"target_parameters": None, "target_modules": ["q_proj"]}, "target_parameters names none of them"),
        (dict, {"target_parameters": ["down_proj"]}, "target_parameters names down_proj. That does not go with"),
        (without("base_layer"), {}, "names gate_up_proj and down_proj. That does not go with"),
        (without("base_layer"), {"target_parameters": ["gate_up_proj"]}, "gate_up_proj, with 4 experts.*another base"),
        (without("layers.1"), {"init_lora_weights": False}, "layers.1.mlp.experts.gate_up_proj, but it has no tensors"),
        (dict, {"r": 2}, "4 experts at rank 2. Is the config from another run"),
        (dict, {"use_dora": True}, "use_dora is not supported with target_parameters"),
        (dict, {"modules_to_save": ["experts"]}, "no tensor holds model.layers.0.mlp.experts.gate_up_proj"),
        (with_a_module, {"target_modules": ["down_proj"]}, "are of the same expert"),
        (adding("down_proj", 4, 40, 72), {}, r"\[4, 72, 40\] is needed"),
        (adding("down_proj_bias", 4, 72), {}, "has no counterpart"),
        (adding("scale", 4), {}, "experts.scale is a parameter that lorakit cannot change"),
    ],
)
def test_what_does_not_add_up_is_refused_with_its_cause(base_of, engine_of, tmp_path, edit, config, message):
    tensors = by_stack(tiny.oracle(base_of("mixtral")), BOTH, 2)
    save_adapter(tmp_path, edit(tensors), **on_stacks(*STACKS) | config)
    with pytest.raises(AdapterError, match=message):
        engine_of("mixtral").load_adapter("refused", tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("granitemoe", on_stacks(*STACKS, modules_to_save=["router"])),
        ("gpt_oss", on_stacks(*STACKS, "router.weight", bias="all")),
    ],
    ids=["modules in the files", "older stacks", "transposed"],
)
def test_a_merged_model_equals_peft(base_of, tmp_path, model_type, config):
    tuned = tiny.make_tuned(base_of(model_type), **copy.deepcopy(config))
    tuned.save_pretrained(tmp_path / "adapter")
    merge(open_source(tmp_path / "adapter"), tmp_path / "merged", lambda total: nullcontext(lambda: None))
    expected = tiny.oracle_logprobs(tuned, PROMPT)
    assert (tiny.oracle_logprobs(tiny.oracle(tmp_path / "merged"), PROMPT) - expected).abs().max() < 1e-3
    assert (tiny.oracle_logprobs(tiny.oracle(base_of(model_type)), PROMPT) - expected).abs().max() > 0.05


@pytest.mark.parametrize("parameter", ["experts.down_proj", "gate.weight"])
def test_gguf_refuses_experts_and_routers(base_of, tmp_path, parameter):
    adapter = tiny.make_adapter(base_of("mixtral"), tmp_path / "adapter", **on_stacks(parameter))
    with pytest.raises(AdapterError, match="GGUF adapter cannot hold LoRA on experts or routers"):
        write_gguf(open_source(adapter), tmp_path / "it.gguf")
