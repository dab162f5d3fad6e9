"""Whatever is done to an adapter on experts or to an MXFP4 file, it is read or refused with a cause."""

import random
from collections import Counter

import tiny
import torch
from expert_adapters import STACKS, by_module, by_stack
from fuzzing import scaled
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorakit.base.errors import AdapterError, ModelError
from lorakit.base.hub import Repository
from lorakit.export.base_model import BaseModel
from lorakit.lora.config import parse_config
from lorakit.lora.description import describe
from lorakit.lora.source import AdapterSource
from lorakit.lora.updates import build_content
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.experts import StoredExpert
from lorakit.models.formats.mxfp4 import Mxfp4

CASES = scaled(400)
KEY_EDITS = [
    (".lora_", ".base_layer.lora_"),
    (".base_layer", ""),
    (".experts", ".gate"),
    (".experts", ".input_linear"),
    (".mlp.", ".block_sparse_moe."),
    (".1.", ".7."),
    (".0.", ".00."),
    ("up_proj", "w3"),
    ("lora_A.weight", "down_proj"),
    ("lora_A.weight", "gate_up_proj_bias"),
    ("lora_B.weight", "lora_B.bias"),
    ("lora_B.weight", "base_layer.weight"),
    ("lora_A.weight", "lora_embedding_A"),
    ("lora_B.weight", "lora_magnitude_vector"),
]
SETTINGS = {
    "target_parameters": [None, [], STACKS, ["down_proj"], ["weight"], [""], [3], "experts", [*STACKS, "gate.weight"]],
    "target_modules": [None, [], "all-linear", ["experts"], tiny.PROJECTIONS],
    "peft_version": [None, "0.18.0", "0.19.0", "9" * 5000, 19, [], "UNKNOWN"],
    "rank_pattern": [{}, {"gate_up_proj": 2}, {".*": 4096}, {"experts": 1}],
    "modules_to_save": [None, ["experts"], ["gate"]],
    "r": [1, 4, 16],
    "use_dora": [True],
    "init_lora_weights": [False],
}


def misshape(tensor, rng):
    edits = [
        lambda: tensor.transpose(0, -1),
        lambda: tensor[..., : rng.randrange(3)],
        lambda: tensor[:-1],
        lambda: tensor[None],
        lambda: tensor[0],
        lambda: tensor.flatten()[0],
        lambda: tensor.to(rng.choice([torch.int8, torch.float16, torch.bool])),
    ]
    return rng.choice(edits)().contiguous() if tensor.ndim and tensor.numel() else tensor


def damage(tensors, fields, rng):
    key = rng.choice(sorted(tensors))
    old, new = rng.choice(KEY_EDITS)
    setting = rng.choice(sorted(SETTINGS))
    match rng.randrange(6):
        case 0:
            tensors[key] = misshape(tensors[key], rng)
        case 1:
            tensors[key.replace(old, new)] = tensors[key]
        case 2:
            for each in list(tensors):
                tensors[each.replace(old, new)] = tensors.pop(each)
        case 3:
            for each in [each for each in tensors if each.startswith(key.rpartition("lora_")[0] + "lora_")]:
                del tensors[each]
        case _:
            fields[setting] = rng.choice(SETTINGS[setting])


def test_expert_adapters(base_of, tmp_path, monkeypatch):
    folder = base_of("mixtral")
    plain = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
    base = BaseModel(parse_config(plain), str(folder)).with_weights()
    model = tiny.oracle(folder)
    originals = [
        (by_stack(model, ["gate_up_proj", "down_proj"], 2), plain | {"target_parameters": STACKS}),
        (by_module(model, experts=[0, 1]), plain | {"target_modules": tiny.PROJECTIONS}),
    ]
    monkeypatch.setattr(AdapterSource, "tensors", lambda source: tensors)
    outcomes = Counter()
    for seed in range(CASES):
        rng = random.Random(seed)
        tensors, fields = map(dict, rng.choice(originals))
        for _ in range(rng.randint(1, 2)):
            damage(tensors, fields, rng)
        try:
            describe(AdapterSource("it", fields), None, False)
        except AdapterError:
            outcomes["not described"] += 1
        try:
            content = build_content(tensors, parse_config(fields), base)
        except AdapterError:
            outcomes["refused"] += 1
            continue
        outcomes["read"] += 1
        # Every value of every pair reaches a site, whose matrix it fits.
        pairs = [(site, pair) for site, update in content.updates.items() for pair in update.pairs]
        used = sum(pair.down.numel() + pair.up.numel() for _, pair in pairs)
        assert used == sum(tensor.numel() for key, tensor in tensors.items() if "lora_" in key), seed
        for site, pair in pairs:
            targets = [target for target in base.modules.targets.values() if target.site == site]
            assert pair.down.shape[1] == targets[0].columns, seed
            assert pair.first_output + len(pair.up) <= sum(target.rows for target in targets), seed
    assert min(outcomes[each] for each in ("read", "refused", "not described")) > CASES / 10, outcomes


def test_mxfp4(tmp_path):
    outcomes = Counter()
    for seed in range(CASES):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        experts, outputs, groups = (rng.randint(1, 3) for _ in range(3))
        blocks = torch.randint(256, (experts, outputs, groups, 16), dtype=torch.uint8)
        scales = torch.randint(*rng.choice([(0, 4), (4, 250), (248, 256)]), blocks.shape[:3], dtype=torch.uint8)
        tensors = {"it_blocks": blocks, "it_scales": scales}
        key = rng.choice(sorted(tensors))
        if rng.random() < 0.4:
            tensors[key] = misshape(tensors[key], rng)
        elif rng.random() < 0.1:
            del tensors["it_scales"]
        save_file(tensors, tmp_path / "model.safetensors")
        inputs = 32 * groups - rng.choice([0] * 8 + [1, 16])
        place = {"expert": experts - 1, "first_output": 0, "tensor_shape": (experts, outputs, inputs)}
        checkpoint = Checkpoint(Repository(tmp_path, ModelError), weight_format=Mxfp4())
        try:
            weights = Mxfp4().read(StoredExpert(checkpoint, "it", outputs, inputs, torch.float32, **place))
        except ModelError as error:
            outcomes["refused" if "it_blocks" in str(error) or "it_scales" in str(error) else "vague"] += 1
            continue
        outcomes["read"] += 1
        expected = convert_moe_packed_tensors(*tensors.values(), dtype=torch.float64)[-1].T
        assert torch.equal(weights.rows(0, outputs).double(), expected), seed
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 10, outcomes
    assert not outcomes["vague"]
