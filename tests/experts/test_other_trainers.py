"""Adapters on experts as Unsloth and Tinker save them. Each must act as it did in training."""

import pytest
import tiny
import torch
from expert_adapters import PREFIX, STACKS, by_stack, holders, save_adapter

from lorakit.base.errors import AdapterError
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.lora.conversion import convert
from lorakit.lora.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

RANK = 4
BOTH = ["gate_up_proj", "down_proj"]
UNSLOTH = {"target_modules": [], "target_parameters": STACKS, "auto_mapping": {"unsloth_fixed": True}}
ONLY_DOWN = {"parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert"}}}


def assert_acts_as(engine, adapter, merged):
    engine.load_adapter("it", adapter)
    assert tiny.distance(engine.generate(tiny.tokens(24), adapter="it", **tiny.SCORED), merged) < 1e-3


def grouped_by_expert(up):
    experts = up.shape[1] // RANK
    return torch.cat([up[:, expert::experts] for expert in range(experts)], dim=1)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"lora_B_layout": "rank_major"}, ()),
        ({"lora_B_layout": "grouped_by_expert"}, "lora_B.weight"),
        ({"lora_B_layout": "rank_major", "unsloth_fused_expert_lora": ONLY_DOWN}, "experts.lora_B.weight"),
    ],
)
def test_unsloth_states_the_order_of_lora_b(base_of, engine_of, tmp_path, fields, ending):
    merged = tiny.oracle(base_of("qwen3_moe"))
    tensors = by_stack(merged, BOTH, 2)
    tensors |= {key: grouped_by_expert(up) for key, up in tensors.items() if key.endswith(ending)}
    adapter = save_adapter(tmp_path / "saved", tensors, **UNSLOTH | fields)
    assert_acts_as(engine_of("qwen3_moe"), adapter, merged)
    convert(open_source(adapter), tmp_path / "converted")
    assert_acts_as(engine_of("qwen3_moe"), tmp_path / "converted", merged)
    assert compare_with_peft(open_source(adapter), str(base_of("qwen3_moe")), ["The dog"], 1e-3, False, None)["ok"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "does not say in which order"), ({"lora_B_layout": [1]}, "lora_B_layout must be")],
)
def test_an_order_that_is_not_known_is_refused(base_of, engine_of, tmp_path, fields, message):
    save_adapter(tmp_path, by_stack(tiny.oracle(base_of("qwen3_moe")), BOTH, 2), **UNSLOTH | fields)
    with pytest.raises(AdapterError, match=message):
        engine_of("qwen3_moe").load_adapter("refused", tmp_path)


def test_unsloth_has_a_module_for_each_of_gpt_osss_experts(base_of, engine_of, tmp_path):
    """Its config may name the stacks too, though it has no tensors for them."""
    torch.manual_seed(0)
    merged = tiny.oracle(base_of("gpt_oss")).requires_grad_(False)
    tensors = {}
    for holder, module in holders(merged):
        for leaf in BOTH:
            for expert, weight in enumerate(getattr(module, leaf)):
                name = f"{PREFIX}{holder}.{leaf}s.{expert}"
                down = tensors[f"{name}.lora_A.weight"] = 0.15 * torch.randn(RANK, len(weight))
                up = tensors[f"{name}.lora_B.weight"] = 0.15 * torch.randn(weight.shape[1], RANK)
                weight += 2 * (up @ down).T
    targets = [f"{leaf}s.{expert}" for leaf in BOTH for expert in range(4)]
    save_adapter(tmp_path, tensors, **UNSLOTH | {"target_modules": targets})
    assert_acts_as(engine_of("gpt_oss"), tmp_path, merged)


def as_tinker(model):
    """The tensors of an adapter, which is also merged into `model`."""
    torch.manual_seed(0)
    tensors = {}
    for holder, module in holders(model.requires_grad_(False)):
        stacks = [*module.gate_up_proj.chunk(2, dim=1), module.down_proj]
        for leaf, stack in zip(("w1", "w3", "w2"), stacks, strict=True):
            experts, outputs, inputs = stack.shape
            downs, ups = (experts, 1) if leaf == "w2" else (1, experts)
            down = tensors[f"{PREFIX}{holder}.{leaf}.lora_A.weight"] = 0.15 * torch.randn(downs, RANK, inputs)
            up = tensors[f"{PREFIX}{holder}.{leaf}.lora_B.weight"] = 0.15 * torch.randn(ups, outputs, RANK)
            stack += 2 * up @ down
    return tensors


def test_tinker_shares_one_matrix_of_each_pair_among_the_experts(base_of, engine_of, tmp_path):
    merged = tiny.oracle(base_of("qwen3_moe"))
    save_adapter(tmp_path, as_tinker(merged), target_modules="all-linear")
    assert_acts_as(engine_of("qwen3_moe"), tmp_path, merged)
    assert compare_with_peft(open_source(tmp_path), str(base_of("qwen3_moe")), ["The dog"], 1e-3, False, None)["ok"]


def test_a_small_file_cannot_stand_for_countless_experts(engine_of, tmp_path):
    module = f"{PREFIX}model.layers.0.mlp.experts.w1"
    tensors = {f"{module}.lora_A.weight": torch.ones(1, 1, 1), f"{module}.lora_B.weight": torch.ones(2**18, 1, 1)}
    with pytest.raises(AdapterError, match="too large"):
        engine_of("qwen3_moe").load_adapter("refused", save_adapter(tmp_path, tensors, target_modules="all-linear"))


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("w1.lora_A", (RANK, 72), "not a matrix for each expert"),
        ("w1.lora_A", (3, RANK, 72), "how many experts"),
        ("w1.lora_B", (4, 24, RANK), "how many experts"),
        ("0.gate_proj.lora_A", (RANK, 72), "of the same expert"),
    ],
)
def test_tinkers_stacks_that_do_not_fit_are_refused(base_of, engine_of, tmp_path, key, shape, message):
    tensors = as_tinker(tiny.oracle(base_of("qwen3_moe")))
    tensors[f"{PREFIX}model.layers.0.mlp.experts.{key}.weight"] = torch.ones(shape)
    with pytest.raises(AdapterError, match=message):
        engine_of("qwen3_moe").load_adapter("refused", save_adapter(tmp_path, tensors, target_modules="all-linear"))
