"""The kinds of model that a case can have, and how a tiny one of each is written."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import quantized_samples
import tiny
import tiny_experts
import tiny_recurrent
import tiny_types
import tiny_vision
from models import test_gemma4 as gemma4
from mxfp4_files import write_mxfp4


@dataclass(frozen=True)
class Family:
    """Its traits are any of: windows, state, experts, images, foreign (on transformers' layers) and own_cache."""

    name: str
    traits: frozenset[str]
    write: Callable  # into a folder. For a model with images, it gives the processor
    checkpoints: tuple[str, ...] = ()  # quantised files of this model


def text(name, traits="", **config):
    return Family(name, frozenset(traits.split()), partial(tiny.make_model, model_type=name, **config))


def with_experts(name, traits=""):
    return text(name, f"experts {traits}", **tiny_experts.CONFIGS[name])


def recurrent(name, traits=""):
    return Family(name, frozenset(["state", *traits.split()]), partial(tiny_recurrent.make_model, case=name))


def seeing(name, traits="", **options):
    def write(folder):
        processor = tiny_vision.Model(folder, name, **options).processor
        tiny.edit_tensors(folder / "model.safetensors", tiny_recurrent.as_if_trained)
        return processor

    return Family(f"{name} with images", frozenset(["images", *traits.split()]), write)


def foreign(name, traits="", **changes):
    write = partial(tiny_types.make_model, model_type=name, max_position_embeddings=1024, **changes)
    return Family(name, frozenset(["foreign", *traits.split()]), write)


def write_sample(folder, name="full"):
    shutil.copytree(quantized_samples.SAMPLES / name, folder)
    tiny.make_tokenizer().save_pretrained(folder)


def write_checkpoint(full, folder, name):
    if name == "mxfp4":
        write_mxfp4(full, folder)
    else:
        write_sample(folder, name)


_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GPT_OSS = tiny_experts.CONFIGS["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
_SMALL_GEMMA = {"model_type": "gemma4_text", "config": gemma4.SMALL}
_ONLY_MAMBA = {"case": "granite_h", "layer_types": ["mamba", "mamba"], "use_cache": False}

FAMILIES = [
    text("llama", attention_bias=True),
    text("qwen3", tie_word_embeddings=True),
    Family("quantised llama", frozenset(), write_sample, tuple(quantized_samples.FORMATS)),
    text("mistral", "windows", sliding_window=33),
    text("gemma3_text", "windows", **_ALTERNATING),
    Family(
        "small gemma4", frozenset(["windows"]), lambda folder: gemma4.make_model(folder, "gemma4_text", gemma4.SMALL)
    ),
    with_experts("qwen3_moe"),
    with_experts("granitemoe"),
    with_experts("mixtral", "windows"),
    with_experts("gemma4_text", "windows"),
    replace(text("gpt_oss", "experts windows", **_GPT_OSS), checkpoints=("mxfp4",)),
    recurrent("lfm2"),
    recurrent("lfm2_moe", "experts"),
    recurrent("lfm3", "windows"),
    recurrent("qwen3_5"),
    recurrent("qwen3_5_moe", "experts"),
    recurrent("granite_h"),
    recurrent("granite_h_moe", "experts"),
    Family("granite_h without attention", frozenset(["state"]), partial(tiny_recurrent.make_model, **_ONLY_MAMBA)),
    seeing("idefics3"),
    seeing("llava"),
    seeing("mllama"),
    seeing("qwen2_5_vl"),
    seeing("qwen3_vl"),
    seeing("mistral3"),
    seeing("gemma3", "windows"),
    seeing("gemma4", "windows"),
    seeing("qwen3_5", "state"),
    seeing("qwen3_5_moe", "state experts"),
    foreign("gpt2", n_positions=1024),
    foreign("cohere2", "windows"),
    foreign("olmoe", "experts"),
    foreign("bloom", "own_cache"),
    foreign("deepseek_v3", "own_cache experts"),
    foreign("mamba", "own_cache"),
]
