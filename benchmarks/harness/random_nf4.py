"""A random model of Llama-3-8B's shape, as bitsandbytes would save it in NF4. It is written a layer at a time."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from harness.files import projection_shapes
from lorakit.models.formats.bitsandbytes import NF4_VALUES

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}
_BLOCK = 64
_WEIGHT_SIZE = 0.02

Tensors = dict[str, torch.Tensor]


def write_model(config: dict, tokenizer_folder: Path, folder: Path) -> None:
    generator = np.random.default_rng(0)
    weight_map: dict[str, str] = {}

    def write_shard(name: str, tensors: Tensors) -> None:
        save_file(tensors, folder / f"{name}.safetensors")
        weight_map.update(dict.fromkeys(tensors, f"{name}.safetensors"))

    for module in ("model.embed_tokens", "lm_head"):
        table = torch.empty(config["vocab_size"], config["hidden_size"], dtype=torch.bfloat16)
        write_shard(module, {f"{module}.weight": table.uniform_(-_WEIGHT_SIZE, _WEIGHT_SIZE)})
    write_shard("norm", _norm(config, "model.norm"))
    for layer in range(config["num_hidden_layers"]):
        write_shard(f"layer-{layer}", _layer(config, f"model.layers.{layer}", generator))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    for file in tokenizer_folder.glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)


def _layer(config: dict, prefix: str, generator: np.random.Generator) -> Tensors:
    tensors = _norm(config, f"{prefix}.input_layernorm") | _norm(config, f"{prefix}.post_attention_layernorm")
    for module, (inputs, outputs) in projection_shapes(config).items():
        tensors |= _matrix(f"{prefix}.{module}.weight", outputs, inputs, generator)
    return tensors


def _norm(config: dict, module: str) -> Tensors:
    return {f"{module}.weight": torch.ones(config["hidden_size"], dtype=torch.bfloat16)}


def _matrix(key: str, outputs: int, inputs: int, generator: np.random.Generator) -> Tensors:
    count = outputs * inputs
    state = {"quant_type": "nf4", "blocksize": _BLOCK, "dtype": "bfloat16", "shape": [outputs, inputs]}
    scales = (generator.random(count // _BLOCK, np.float32) + 1) * _WEIGHT_SIZE
    return {
        key: _tensor_of(generator.bytes(count // 2))[:, None],
        f"{key}.absmax": torch.from_numpy(scales),
        f"{key}.quant_map": NF4_VALUES.clone(),
        f"{key}.quant_state.bitsandbytes__nf4": _tensor_of(json.dumps(state).encode()),
    }


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
