"""Describes the experts and routers of transformers' own modules, whose weights are bare parameters."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lorakit.backends.protocol import Update
from lorakit.lora.base import Target, rows_of
from lorakit.lora.experts.wrappers import GATE_UP
from lorakit.lora.keys import ROUTER_VECTORS


def parameter_targets(name: str, module: Any, sites: Iterator[int]) -> dict[str, Target]:
    """Those of the module's own parameters, if it holds experts or is a router. Stacks take a site for each expert."""
    if isinstance(module, nn.Linear | nn.Embedding | nn.Conv1d | nn.ConvTranspose1d):
        return {}
    targets: dict[str, Target] = {}
    for parameter, tensor in module.named_parameters(recurse=False):
        if tensor.ndim == 3 and "Experts" in type(module).__name__:
            targets |= _expert_targets(name, module, parameter, sites)
    if type(module).__name__.endswith(("Router", "Gate", "Gating")):
        targets |= _router_targets(name, module, sites)
    return targets


def folded(
    weight: torch.Tensor, bias: torch.Tensor | None, update: Update, blend_weight: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """One site's [outputs, inputs] and its bias under an update, as new tensors in float32."""
    weight = weight.to(torch.float32, copy=True)
    if update.replacement:
        weight[update.replacement.indices] = update.replacement.rows.float()
    for pair in update.pairs:
        rows = weight[pair.first_output : pair.first_output + len(pair.up)]
        rows.addmm_(pair.up.float(), pair.down.float(), alpha=blend_weight * pair.scale)
    if update.gain_and_shift is None:
        return weight, None if bias is None else bias.to(torch.float32, copy=True)
    gain, shift = update.gain_and_shift
    untouched = (0, len(weight) - len(gain))
    gain = functional.pad(gain, untouched, value=1.0)
    shift = functional.pad(shift, untouched)
    return weight * gain[:, None], shift if bias is None else bias.float() * gain + shift


def _expert_targets(name: str, module: Any, parameter: str, sites: Iterator[int]) -> dict[str, Target]:
    is_transposed = getattr(module, "is_transposed", False)
    stack = getattr(module, parameter).detach()
    if is_transposed:
        stack = stack.mT
    biases = getattr(module, f"{parameter}_bias", None)
    _, rows, columns = stack.shape
    leaves = [parameter]
    if parameter == GATE_UP and getattr(module, "is_concatenated", False) and not is_transposed:
        leaves = ["gate_proj", "up_proj"]  # as an adapter with a module for each expert has them
    size = rows // len(leaves)
    quantized = getattr(module, "quantized_stacks", {}).get(parameter)

    targets = {}
    for expert, matrix in enumerate(stack):
        site = next(sites)
        unpack = partial(quantized.rows, expert) if quantized else partial(rows_of, matrix)
        for first, leaf in zip(range(0, rows, size), leaves, strict=True):
            bias = None if biases is None else _on_host(biases[expert, first : first + size])
            targets[f"{name}.{expert}.{leaf}"] = Target(
                "linear",
                site,
                size,
                columns,
                unpack,
                bias,
                first,
                is_transposed,
                is_quantized=bool(quantized),
                stack=parameter,
            )
    return targets


def _router_targets(name: str, module: Any, sites: Iterator[int]) -> dict[str, Target]:
    targets = {}
    weight = getattr(module, "weight", None)
    if isinstance(weight, torch.Tensor) and weight.ndim == 2:
        bias = getattr(module, "bias", None)
        bias = _on_host(bias) if isinstance(bias, torch.Tensor) else None
        rows, columns = weight.shape
        targets[name] = Target("linear", next(sites), rows, columns, partial(rows_of, weight.detach()), bias)
    for leaf in ROUTER_VECTORS:
        vector = getattr(module, leaf, None)
        if isinstance(vector, torch.Tensor) and vector.ndim == 1:
            targets[f"{name}.{leaf}"] = Target("norm", next(sites), len(vector), 0, partial(rows_of, vector.detach()))
    return targets


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.is_meta else tensor.detach().cpu()
