"""Adapters on experts in the layouts that the installed PEFT no longer writes, each with the model that it means."""

import json

import torch
from safetensors.torch import save_file

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PREFIX = "base_model.model."


def save_adapter(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    return folder


def holders(model):
    return [(name, module) for name, module in model.named_modules() if name.endswith(".experts")]


@torch.no_grad()
def by_module(model, leaves=("gate_proj", "up_proj", "down_proj"), experts=None, scales=None, dora=False, rank=4):
    """The tensors of an adapter with a module for each expert, which is also merged into `model`.

    `leaves` name the gate, up and down projections, and None leaves one out. `scales` are by leaf.
    """
    torch.manual_seed(5)
    tensors = {}
    for holder, module in holders(model):
        for expert in experts or range(len(module.down_proj)):
            weights = [*module.gate_up_proj[expert].chunk(2), module.down_proj[expert]]
            for leaf, weight in zip(leaves, weights, strict=True):
                if leaf is None:
                    continue
                name = f"{PREFIX}{holder}.{expert}.{leaf}"
                down = tensors[f"{name}.lora_A.weight"] = 0.15 * torch.randn(rank, weight.shape[1])
                up = tensors[f"{name}.lora_B.weight"] = 0.15 * torch.randn(len(weight), rank)
                weight += (scales or {}).get(leaf, 2) * up @ down
                if dora:
                    magnitude = tensors[f"{name}.lora_magnitude_vector"] = 0.5 + torch.rand(len(weight))
                    weight *= (magnitude / weight.norm(dim=1))[:, None]
    return tensors


@torch.no_grad()
def by_stack(model, inner_first, a_axis, rank=4):
    """The same for target_parameters, where lora_A lies along this axis of each 3-D parameter."""
    torch.manual_seed(6)
    tensors = {}
    for holder, module in holders(model):
        for depth, parameter in enumerate(reversed(inner_first)):
            stack = getattr(module, parameter)
            experts = len(stack)
            name = PREFIX + holder + ".base_layer" * depth
            down = tensors[f"{name}.lora_A.weight"] = 0.15 * torch.randn(experts * rank, stack.shape[a_axis])
            up = tensors[f"{name}.lora_B.weight"] = 0.15 * torch.randn(stack.shape[3 - a_axis], experts * rank)
            for expert in range(experts):
                product = up[:, expert::experts] @ down[expert * rank :][:rank]
                stack[expert] += 2 * (product if a_axis == 2 else product.T)
    return tensors
