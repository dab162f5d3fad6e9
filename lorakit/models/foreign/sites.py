"""Finds the places of a transformers model that an adapter can change, by watching it run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lorakit.base.errors import ModelError
from lorakit.lora.base import Modules, Target, plain_name, rows_of
from lorakit.lora.experts.targets import parameter_targets
from lorakit.models import towers


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def is_embedding(module: nn.Module) -> bool:
    """Of the subclasses, only one that scales its rows is known to do nothing else."""
    is_scaled = isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
    return type(module) is nn.Embedding or is_scaled


def is_norm(module: nn.Module) -> bool:
    """Each model in transformers has its own class of norm, and they share no base."""
    weight = getattr(module, "weight", None)
    return "Norm" in type(module).__name__ and isinstance(weight, torch.Tensor) and weight.ndim == 1


@dataclass
class Usage:
    """What one forward pass did with the model's modules."""

    # For each call, the shape of its output without the last axis. None if that is no plain projection's or table's.
    calls: dict[nn.Module, list[tuple[int, ...] | None]] = field(default_factory=dict)
    read: set[int] = field(default_factory=set)  # the ids of the parameters that went into an operation

    def is_bypassed(self, module: nn.Module) -> bool:
        """Whether the model reads the module's weight and never calls it, as Mamba does with dt_proj."""
        return module not in self.calls and id(getattr(module, "weight", None)) in self.read

    def is_plain(self, module: nn.Module) -> bool:
        """Some routers are a subclass of nn.Linear, and give their choices along with its product."""
        return None not in self.calls.get(module, ())

    def is_idle(self, module: nn.Module) -> bool:
        is_called = any(part in self.calls for part in module.modules())
        return not is_called and self.read.isdisjoint(map(id, module.parameters()))


def observe(model: Any, run: Callable[[], object]) -> Usage:
    usage = Usage()

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        usage.calls.setdefault(module, []).append(_leading_shape(module, inputs, output))

    handles = [module.register_forward_hook(record) for module in model.modules()]
    try:
        with _ParameterReads(usage.read):
            run()
    finally:
        for handle in handles:
            handle.remove()
    return usage


class _ParameterReads(TorchFunctionMode):
    def __init__(self, read: set[int]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):  # asking for a weight's type or shape does not count
            arguments = (*args, *(kwargs or {}).values())
            self._read.update(id(each) for each in arguments if isinstance(each, nn.Parameter))
        return result


def _leading_shape(module: nn.Module, inputs: Any, output: Any) -> tuple[int, ...] | None:
    if len(inputs) != 1 or not isinstance(inputs[0], torch.Tensor) or not isinstance(output, torch.Tensor):
        return None
    if is_linear(module) and (output.shape[-1], inputs[0].shape[-1]) != _matrix_of(module).shape:
        return None
    return tuple(output.shape[:-1])


@dataclass(frozen=True)
class Sites:
    modules: Modules
    owners: dict[str, nn.Module]  # for each target, the module that holds its weight


def find_sites(model: Any, usage: Usage) -> Sites:
    has_towers = towers.has_towers(model.config)
    idle = set(_idle_parts(model, usage)) if has_towers else set()
    names = {module: plain_name(name) if has_towers else name for name, module in model.named_modules()}
    numbers = count()
    targets: dict[str, Target] = {}
    owners: dict[str, nn.Module] = {}
    for module, name in names.items():
        if module not in idle:
            own = _targets_of(name, module, usage, numbers)
            targets |= own
            owners |= dict.fromkeys(own, module)

    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if names.get(embedding) not in targets or names.get(head) not in targets or not is_linear(head):
        raise ModelError("it has no single table of tokens, or no single matrix that gives their logits")
    unused = frozenset(names[module] for module in idle)
    modules = Modules(targets, names[embedding], names[head], tied=head.weight is embedding.weight, unused=unused)
    return Sites(modules, owners)


def _idle_parts(model: Any, usage: Usage) -> Iterator[nn.Module]:
    """The modules of the towers. Deeper down, a module may be idle only because the prompt was short."""
    for part in (*model.children(), *model.base_model.children()):
        if usage.is_idle(part):
            yield from part.modules()


def _targets_of(name: str, module: Any, usage: Usage, numbers: Iterator[int]) -> dict[str, Target]:
    of_parameters = parameter_targets(name, module, numbers)
    if of_parameters:
        if name in of_parameters and usage.is_bypassed(module):
            of_parameters[name] = replace(of_parameters[name], is_bypassed=True)
        return of_parameters
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter) or weight.ndim == 0:
        return {}
    return {name: _target(module, usage, next(numbers))}


def _target(module: Any, usage: Usage, site: int) -> Target:
    weight = module.weight.detach()
    bias = getattr(module, "bias", None)
    bias = bias.detach().cpu() if isinstance(bias, torch.Tensor) else None
    if is_norm(module):
        return Target("norm", site, len(weight), 0, partial(rows_of, weight), bias)
    if is_embedding(module) and usage.is_plain(module) and not usage.is_bypassed(module):
        return Target("embedding", site, len(weight), weight.shape[1], partial(rows_of, weight))
    if not is_linear(module):
        return Target("fixed", site, len(weight), 0, None, bias)

    matrix = _matrix_of(module)
    rows, columns = matrix.shape
    if hasattr(module, "quantized"):
        return Target("linear", site, rows, columns, module.quantized.rows_in_peft, bias, is_quantized=True)
    return Target(
        "linear",
        site,
        rows,
        columns,
        partial(rows_of, matrix),
        bias,
        transposed=isinstance(module, Conv1D),
        is_bypassed=usage.is_bypassed(module),
    )


def _matrix_of(linear: Any) -> torch.Tensor:
    """[outputs, inputs]"""
    weight: torch.Tensor = linear.weight.detach()
    return weight.T if isinstance(linear, Conv1D) else weight
