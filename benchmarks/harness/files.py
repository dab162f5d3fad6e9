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
# "all" is every linear layer but the head, which in most models are the seven projections.
TARGETS = {"all": ("weight",), "attention": ("self_attn",), "experts": ("self_attn", "experts")}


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


def prepare(model: str, targets: str = "all") -> Files:
    """Download the model unless it is a folder, and write the race's adapters, of rank 16 on these `TARGETS`."""
    if Path(model).is_dir():
        folder = Path(model).resolve()
        name = f"local--{folder.name}"
    else:
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))
        name = model.replace("/", "--")
    files = Files(folder, CACHE / (name if targets == "all" else f"{name}--{targets}"))
    write_adapters(files.config, files.work, len(ADAPTER_NAMES), 16, TARGETS[targets])
    return files


def head_size(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def skeleton(config: dict) -> torch.nn.Module:
    """transformers' model, with shapes and no values."""
    from transformers import AutoConfig, AutoModelForCausalLM  # which takes seconds

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


def write_adapters(config: dict, parent: Path, count: int, rank: int, targets: Sequence[str]) -> None:
    """Write the PEFT adapters a0, a1 and so on, but for those that are there already.

    `targets` are parts of the names of the layers' linear modules and of their experts' parameters.
    """
    missing = [index for index in range(count) if not (parent / f"a{index}" / "adapter_config.json").exists()]
    if not missing:
        return
    weights = _targeted_weights(skeleton(config), targets)
    modules = [name.removesuffix(".weight") for name, weight in weights.items() if weight.ndim == 2]
    stacks = [name for name, weight in weights.items() if weight.ndim == 3]
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    settings |= {"target_modules": _endings(modules), "target_parameters": _endings(stacks) or None}
    for index in missing:
        folder = parent / f"a{index}"
        folder.mkdir(parents=True, exist_ok=True)
        save_file(_random_weights(weights, rank, seed=index), folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings))


def _targeted_weights(model: torch.nn.Module, targets: Sequence[str]) -> dict[str, torch.Tensor]:
    weights = {}
    for name, weight in model.named_parameters():
        holder = model.get_submodule(name.rpartition(".")[0])
        is_linear = isinstance(holder, torch.nn.Linear) and weight.ndim == 2
        is_stack = ".experts." in name and weight.ndim == 3
        if (is_linear or is_stack) and ".layers." in name and any(f".{target}." in f"{name}." for target in targets):
            weights[name] = weight.mT if getattr(holder, "is_transposed", False) else weight
    return weights


def _endings(names: list[str]) -> list[str]:
    return sorted({".".join(name.split(".")[-2:]) for name in names})


def _random_weights(weights: dict[str, torch.Tensor], rank: int, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, weight in weights.items():
        holder, _, leaf = name.rpartition(".")
        outputs, inputs = weight.shape[-2:]
        ranks = rank * len(weight) if weight.ndim == 3 else rank
        # PEFT's wrapper for the experts' down_proj lies around the one for gate_up_proj.
        key = f"base_model.model.{holder}" + (".base_layer" if leaf == "gate_up_proj" else "")
        tensors[f"{key}.lora_A.weight"] = (torch.randn(ranks, inputs, generator=generator) / inputs**0.5).bfloat16()
        tensors[f"{key}.lora_B.weight"] = (torch.randn(outputs, ranks, generator=generator) * 0.02).bfloat16()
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
