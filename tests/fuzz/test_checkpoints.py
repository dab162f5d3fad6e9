"""Whatever is done to a config.json or to quantised weights, the model runs or is refused with a cause."""

import json
import math
import shutil
from functools import cache

import pytest
import quantized_samples
import tiny
import tiny_experts
import tiny_recurrent
import tiny_towers
import tiny_vision
import torch
from fuzzing import assert_is_clear, damaged, run_cases
from safetensors.torch import load_file, save_file

from lorakit import Engine, LorakitError
from lorakit.base.options import EngineOptions
from lorakit.cli.models.records import describe_model

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = "model.safetensors"
PROMPT = tiny.tokens(30)  # longer than the windows
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
TEXT_CONFIGS = {
    **{name: (name, config) for name, config in tiny_experts.CONFIGS.items()},
    "ministral3": ("ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}}),
    "gemma4_small": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 24,
            "global_head_dim": 24,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
            "final_logit_softcapping": 30.0,
        },
    ),
}
WITH_TOWERS = ["gemma3", "gemma4", "mistral3", "qwen3_vl"]
DTYPES = [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool, torch.float16, torch.float8_e4m3fn]


@pytest.fixture
def original(tmp_path_factory, vision_models):
    @cache
    def make(name):
        if name in WITH_TOWERS:
            assert answer(vision_models(name).folder), "with an image, it is refused even when it is whole"
            return vision_models(name).folder
        folder = tmp_path_factory.mktemp("original")
        if name in TEXT_CONFIGS:
            return tiny.make_model(folder, TEXT_CONFIGS[name][0], **TEXT_CONFIGS[name][1])
        if name in tiny_recurrent.CASES:
            return tiny_recurrent.make_model(folder, name)
        return quantized_samples.copy_of(name, folder)

    return make


@pytest.fixture
def scratch(original, tmp_path):
    def copy_one_of(names, random, notes):
        notes.append(random.choice(names))
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        return shutil.copytree(original(notes[-1]), tmp_path / "model")

    return copy_one_of


def describe(folder):
    """As `lorakit models --json` does."""
    try:
        record = describe_model(str(folder), EngineOptions.parse({"device": "cpu"}))
    except LorakitError as error:
        assert_is_clear(str(error))
        return
    json.dumps(record, allow_nan=False)
    if record["path"] != "fast":
        assert_is_clear(record["reason"])


def answer(folder, **options):
    """None for a refusal."""
    try:
        with Engine(folder, device="cpu", speculative="off", kv_cache_tokens=256, threads=1, **options) as engine:
            done = engine.generate(PROMPT, **tiny.SCORED | {"max_tokens": 2})
            if (folder / "processor_config.json").exists():
                engine.chat("Hi", images=tiny_vision.picture(1), max_tokens=1)
    except LorakitError as error:
        assert_is_clear(str(error))
        return None
    assert all(map(math.isfinite, done.prompt_logprobs[1:] + done.logprobs))
    return done


def test_the_config_of_a_family(scratch):
    def check(random, notes):
        folder = scratch([*TEXT_CONFIGS, *tiny_recurrent.CASES, *WITH_TOWERS], random, notes)
        path = folder / "config.json"
        path.write_text(json.dumps(damaged(json.loads(path.read_text()), random, notes)))
        describe(folder)
        if (done := answer(folder, dtype="float32")) is None:
            return "refused"
        try:
            distance = tiny.distance(done, (tiny_towers if notes[0] in WITH_TOWERS else tiny).oracle(folder))
        except Exception:  # transformers reads fields that lorakit has no use for
            return "ran"
        assert distance < 1e-3
        return "equals transformers"

    outcomes = run_cases(check, 9)
    assert min(outcomes["refused"], outcomes["equals transformers"]) >= outcomes.total() // 10


def damage_tensor(tensor, random):
    if not (tensor.ndim and tensor.numel()):
        return tensor
    if random.random() < 0.5:
        as_bytes = tensor.flatten().view(torch.uint8).clone()
        start = random.randrange(len(as_bytes))
        as_bytes[start : start + random.choice([1, 4, len(as_bytes)])] = random.choice([0, 0x39, 0x7B, 0x7F, 0x80, 255])
        return as_bytes.view(tensor.dtype).view(tensor.shape)
    shapes = [tensor.transpose(0, -1), tensor[:0], tensor[:-1], tensor[..., :1], tensor[None], tensor.flatten()[0]]
    return random.choice([*shapes, tensor.flatten(), tensor.to(random.choice(DTYPES))]).contiguous()


def damage_weights(path, random, notes):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    key = random.choice(sorted(key for key in tensors if "_proj" in key))
    notes.append(key)
    if "quant_state" in key:  # JSON, as bytes
        text = json.dumps(damaged(json.loads(bytes(tensors[key])), random, notes))
        tensors[key] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    elif random.random() < 0.1:
        del tensors[key]
    else:
        tensors[key] = damage_tensor(tensors[key], random)
    save_file(tensors, path)


def test_a_quantised_checkpoint(scratch):
    def check(random, notes):
        folder = scratch(quantized_samples.FORMATS, random, notes)
        if random.random() < 0.5:
            damage_weights(folder / WEIGHTS, random, notes)
        else:
            settings = json.loads((folder / "config.json").read_text())["quantization_config"]
            tiny.edit_json(folder / "config.json", quantization_config=damaged(settings, random, notes))
            describe(folder)
        return "ran" if answer(folder, dtype=random.choice(["float32", "bfloat16"])) else "refused"

    assert run_cases(check, 20).keys() == {"refused", "ran"}
