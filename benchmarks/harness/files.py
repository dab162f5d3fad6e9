"""The model and the seeded adapters that the benchmarks run on. They are written once, and kept in the user's cache."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from harness.workloads import ADAPTER_NAMES

CACHE = Path.home() / ".cache" / "lorakit-race"
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Files:
    model: Path
    work: Path  # holds the race's adapters, each under its name, and the servers' logs

    @property
    def config(self) -> dict:
        return json.loads((self.model / "config.json").read_text())

    @property
    def adapters(self) -> dict[str, Path]:
        return {name: self.work / name for name in ADAPTER_NAMES}


def prepare(hub_id: str) -> Files:
    """Download the model, and write the race's adapters: rank 16 on all seven projections."""
    model = Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    files = Files(model, CACHE / hub_id.replace("/", "--"))
    write_adapters(files.config, files.work, len(ADAPTER_NAMES), 16, PROJECTIONS)
    return files


def head_size(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def write_adapters(config: dict, parent: Path, count: int, rank: int, targets: Sequence[str]) -> None:
    """Write the PEFT adapters a0, a1 and so on, but for those that are there already."""
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    for index in range(count):
        folder = parent / f"a{index}"
        if not (folder / "adapter_config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            save_file(_random_weights(config, rank, targets, seed=index), folder / "adapter_model.safetensors")
            (folder / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": list(targets)}))


def _random_weights(config: dict, rank: int, targets: Sequence[str], seed: int) -> dict[str, torch.Tensor]:
    generator, tensors = torch.Generator().manual_seed(seed), {}
    shapes = {module: shape for module, shape in projection_shapes(config).items() if module.endswith(tuple(targets))}
    for layer in range(config["num_hidden_layers"]):
        for module, (inputs, outputs) in shapes.items():
            key = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{key}.lora_A.weight"] = (torch.randn(rank, inputs, generator=generator) / inputs**0.5).bfloat16()
            tensors[f"{key}.lora_B.weight"] = (torch.randn(outputs, rank, generator=generator) * 0.02).bfloat16()
    return tensors


def projection_shapes(config: dict) -> dict[str, tuple[int, int]]:
    """The inputs and the outputs of each."""
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    queries, keys = (head_size(config) * config[heads] for heads in ("num_attention_heads", "num_key_value_heads"))
    return {
        "self_attn.q_proj": (hidden, queries),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (queries, hidden),
        "mlp.gate_proj": (hidden, intermediate),
        "mlp.up_proj": (hidden, intermediate),
        "mlp.down_proj": (intermediate, hidden),
    }
