"""Quantised experts stay narrow, and answer as transformers does on the same weights widened."""

import shutil

import pytest
import tiny
import tiny_experts
import torch
from expert_adapters import STACKS, by_module, holders, save_adapter
from mxfp4_files import write_mxfp4
from peft import PeftModel
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorakit import Request
from lorakit.base.errors import ModelError
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.lora.source import open_source
from lorakit.models import families
from lorakit.models.formats import nf4
from lorakit.models.formats.bitsandbytes import NF4_VALUES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
FOREIGN = pytest.mark.filterwarnings("ignore:.*transformers' own layers")
PROMPT = tiny.tokens(30)
WEIGHTS = "model.safetensors"
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": STACKS}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """The folders of an MXFP4 model, of the same model widened by transformers, and of an adapter."""
    folder = tmp_path_factory.mktemp("gpt_oss")
    sizes = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
    wide = tiny.make_model(folder / "wide", "gpt_oss", **tiny_experts.CONFIGS["gpt_oss"] | sizes)
    packed = write_mxfp4(wide, folder / "narrow")
    widened = {key: convert_moe_packed_tensors(*twins, dtype=torch.float32) for key, twins in packed.items()}
    tiny.edit_tensors(wide / WEIGHTS, lambda tensors: tensors | widened)
    return folder / "narrow", wide, tiny.make_adapter(wide, folder / "adapter", bias="all", **ON_EXPERTS)


def test_mxfp4_equals_peft_and_stays_narrow(make_engine, gpt_oss, backend):
    narrow, wide, adapter = gpt_oss
    engine = make_engine(narrow, adapters={"a": adapter}, backend=backend)
    base, tuned = engine.generate([Request(PROMPT), Request(PROMPT, adapter="a")], **tiny.SCORED)
    tiny.assert_equals_peft(base, wide)
    tiny.assert_equals_peft(tuned, wide, adapter)
    experts = sum(module.gate_up_proj.nbytes + module.down_proj.nbytes for _, module in holders(tiny.oracle(wide)))
    assert make_engine(wide, backend=backend).stats()["weight_bytes"] - engine.stats()["weight_bytes"] > 0.8 * experts


def test_mxfp4_in_integers_is_close_and_the_same_in_any_batch(make_engine, gpt_oss, compiled):
    narrow, wide, adapter = gpt_oss
    engine = make_engine(narrow, adapters={"a": adapter}, dtype="bfloat16", prefix_caching=False)
    alone = engine.generate(PROMPT, adapter="a", **tiny.SCORED)
    _, together = engine.generate([Request(tiny.tokens(9, 1)), Request(PROMPT, adapter="a")], **tiny.SCORED)
    assert tiny.essence(alone) == tiny.essence(together)
    rounded = make_engine(wide, adapters={"a": adapter}, dtype="bfloat16")
    expected = rounded.generate(PROMPT, adapter="a", **tiny.SCORED)
    differences = torch.tensor(alone.prompt_logprobs[1:]) - torch.tensor(expected.prompt_logprobs[1:])
    assert differences.abs().median() < 0.01


def test_verify_runs_peft_on_mxfp4(gpt_oss):
    narrow, wide, adapter = gpt_oss
    report = compare_with_peft(open_source(adapter), str(narrow), ["The quick fox"], 1e-3, False, None, str(wide))
    assert report["ok"]
    assert report["quantized"]["largest_difference"] < 1e-3


@pytest.mark.parametrize(
    ("suffix", "edit", "problem"),
    [
        ("_scales", lambda tensor: tensor.fill_(255), "holds NaN"),
        ("_scales", lambda tensor: tensor[:, :, :1].contiguous(), "has the shape"),
        ("_blocks", lambda tensor: tensor.to(torch.int8), "is int8, not uint8"),
    ],
)
def test_damaged_mxfp4_is_refused_by_its_tensor(make_engine, gpt_oss, tmp_path, suffix, edit, problem):
    folder = shutil.copytree(gpt_oss[0], tmp_path / "model")
    key = f"model.layers.1.mlp.experts.down_proj{suffix}"
    tiny.edit_tensors(folder / WEIGHTS, lambda tensors: tensors | {key: edit(tensors[key])})
    with pytest.raises(ModelError, match=f"{key} {problem}"):
        make_engine(folder)


def write_float8(full, folder):
    """Every matrix of the layers in blocks of 16 by 32, beside the same weights widened."""
    narrow = shutil.copytree(full, folder / "narrow")
    wide = shutil.copytree(full, folder / "wide")
    widened = {}

    def quantize(tensors):
        torch.manual_seed(0)
        for key in [key for key, tensor in tensors.items() if ".layers." in key and tensor.ndim > 1]:
            *experts, rows, columns = tensors[key].shape
            grid = 0.01 + 0.03 * torch.rand(*experts, -(-rows // 16), -(-columns // 32))
            scales = grid.repeat_interleave(16, -2).repeat_interleave(32, -1)[..., :rows, :columns]
            tensors |= {key: (tensors[key] / scales).to(torch.float8_e4m3fn), f"{key}_scale_inv": grid}
            widened[key] = tensors[key].float() * scales
        return tensors

    tiny.edit_tensors(narrow / WEIGHTS, quantize)
    tiny.edit_json(narrow / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    tiny.edit_tensors(wide / WEIGHTS, lambda tensors: tensors | widened)
    return narrow, wide


@FOREIGN
@pytest.mark.parametrize("is_foreign", [False, True], ids=["ours", "transformers"])
@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"], ids=["modules", "stacks"])
def test_a_checkpoint_with_quantised_experts(make_engine, base_of, tmp_path, monkeypatch, model_type, is_foreign):
    narrow, wide = write_float8(base_of(model_type), tmp_path)
    stacks = tiny.make_adapter(wide, tmp_path / "stacks", **ON_EXPERTS)
    tiny.edit_json(stacks / "adapter_config.json", base_model_name_or_path=None)
    merged = tiny.oracle(wide)
    dora = save_adapter(tmp_path / "dora", by_module(merged, dora=True), target_modules=tiny.PROJECTIONS, use_dora=True)
    if is_foreign:
        monkeypatch.setattr(families, "obstacle_to_decoder", lambda config: "this is a test")
    engine = make_engine(narrow, adapters={"stacks": stacks, "dora": dora})
    answers = engine.generate([Request(PROMPT, adapter=name) for name in (None, "stacks", "dora")], **tiny.SCORED)
    tiny.assert_equals_peft(answers[0], wide)
    tiny.assert_equals_peft(answers[1], wide, stacks)
    assert tiny.distance(answers[2], merged) < 1e-3
    assert engine.stats()["weight_bytes"] < 0.55 * (wide / WEIGHTS).stat().st_size


@torch.no_grad()
def round_to_nf4(weight):
    """By the quantiser that other tests hold to bitsandbytes' bits."""
    codes, scales = nf4._quantize(weight.flatten(), torch.float32)
    levels = NF4_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten().int()]
    values = levels.view(-1, 64) * nf4._quantize_scales(scales)[:, None]
    weight.copy_(values.flatten()[: weight.numel()].view_as(weight))


@pytest.mark.parametrize("quantize", ["nf4", "nf4-experts"])
@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_nf4_rounds_the_linear_layers_as_qlora_does_and_the_experts_if_asked(
    make_engine, base_of, tmp_path, model_type, quantize
):
    base = base_of(model_type)
    adapter = tiny.make_adapter(base, tmp_path, **ON_EXPERTS)
    model = tiny.oracle(base)
    weights = [module.weight for module in model.model.modules() if type(module) is torch.nn.Linear]
    if quantize == "nf4-experts":
        for _, module in holders(model):
            weights += [half for matrix in module.gate_up_proj.data for half in matrix.chunk(2)]
            weights += list(module.down_proj.data)
    for weight in weights:
        round_to_nf4(weight)
    engine = make_engine(base, adapters={"a": adapter}, quantize=quantize)
    completion = engine.generate(PROMPT, adapter="a", **tiny.SCORED)
    assert tiny.distance(completion, PeftModel.from_pretrained(model, adapter)) < 1e-3
    assert tiny.distance(completion, tiny.oracle(base, adapter)) > 0.05
