"""Quantised experts and routers in transformers' own layers, which want them as whole parameters."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import nn

from lorakit.backends.narrow import NarrowWeights, Weights
from lorakit.lora.base import Stack, Target, stacks_in
from lorakit.lora.experts.names import with_older_leaf
from lorakit.lora.experts.targets import parameter_targets
from lorakit.models.checkpoint import Checkpoint, StoredModule, WeightFormat
from lorakit.models.experts import ExpertModule, StoredExpert, StoredRouter, has_stack


@dataclass(frozen=True)
class QuantizedStack:
    """One of the `quantized_stacks` of a module of experts. Between calls its parameter is only a shape."""

    experts: list[list[Weights]]  # the parts of each one's matrix
    is_transposed: bool
    hollow: nn.Parameter

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in self.experts for part in parts)

    def rows(self, expert: int, first: int, count: int) -> torch.Tensor:
        return self._matrix(expert)[first : first + count].to("cpu", torch.float32)

    def widened(self, experts: list[int] | None = None) -> nn.Parameter:
        """The matrices of any other experts are junk, on pages that are never touched."""
        stack = torch.empty(self.hollow.shape, dtype=self.hollow.dtype, device=self.hollow.device)
        for expert in range(len(stack)) if experts is None else experts:
            matrix = self._matrix(expert)
            stack[expert] = matrix.T if self.is_transposed else matrix
        return nn.Parameter(stack, requires_grad=False)

    def _matrix(self, expert: int) -> torch.Tensor:
        parts = self.experts[expert]
        return torch.cat([part.rows(0, part.outputs) if isinstance(part, NarrowWeights) else part for part in parts])


@dataclass
class QuantizedParameters:
    """Reads those of a model's bare parameters that are quantised."""

    checkpoint: Checkpoint
    weight_format: WeightFormat
    device: torch.device
    dtype: torch.dtype
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # what transformers is to load in their place
    stored_names: set[str] = field(default_factory=set)  # of the modules and the tensors that have been read
    _stacks: dict[str, QuantizedStack] = field(default_factory=dict)

    def read(self, skeleton: Any) -> None:
        for name, module in skeleton.named_modules():
            targets = parameter_targets(name, module, count())
            for stack in stacks_in(targets).get(name, {}).values():
                self._read_stack(stack)
            if name in targets:
                self._read_router(name, targets[name])

    def install(self, model: Any) -> None:
        for name, stack in self._stacks.items():
            holder, _, parameter = name.rpartition(".")
            module = model.get_submodule(holder)
            if not hasattr(module, "quantized_stacks"):
                module.quantized_stacks = {}
                module.widening_hooks = [
                    module.register_forward_pre_hook(_widen_chosen, with_kwargs=True),
                    module.register_forward_hook(_let_go, always_call=True),
                ]
            module.quantized_stacks[parameter] = stack
            setattr(module, parameter, stack.hollow)

    def _read_router(self, name: str, target: Target) -> None:
        """It is small, so it is widened for good."""
        weights = self.weight_format.read(StoredRouter(self.checkpoint, name, target.rows, target.columns, self.dtype))
        if weights is not None:
            self.tensors[f"{name}.weight"] = weights.rows(0, weights.outputs)
            self.stored_names.add(name)

    def _read_stack(self, stack: Stack) -> None:
        stored = [
            [self._stored(stack, index, *each) for each in expert.items()] for index, expert in enumerate(stack.experts)
        ]
        narrow = [[self.weight_format.read(module) for module in modules] for modules in stored]
        if all(part is None for parts in narrow for part in parts):
            return
        experts: list[list[Weights]] = []
        for modules, parts in zip(stored, narrow, strict=True):
            found = [module.whole() if part is None else part for module, part in zip(modules, parts, strict=True)]
            experts.append([part.to(self.device) for part in found])
            self.stored_names.update(module.name for module in modules)
        self.stored_names.update(stack.name + suffix for suffix in ("_blocks", "_scales", "_scale_inv"))
        hollow = torch.tensor(torch.nan, dtype=self.dtype, device=self.device).expand(stack.shape)
        self.tensors[stack.name] = hollow
        self._stacks[stack.name] = QuantizedStack(experts, stack.transposed, nn.Parameter(hollow, requires_grad=False))

    def _stored(self, stack: Stack, expert: int, name: str, target: Target) -> StoredModule:
        sizes = (target.rows, target.columns, self.dtype)
        if has_stack(self.checkpoint, stack.name):
            shape = (len(stack.experts), stack.rows, stack.columns)
            place: dict[str, Any] = {"expert": expert, "first_output": target.first_row, "tensor_shape": shape}
            return StoredExpert(self.checkpoint, stack.name, *sizes, stack.transposed, **place)
        if not self.checkpoint.has_matrix(name):
            name = with_older_leaf(name)
        return ExpertModule(self.checkpoint, name, *sizes)


def widen_stacks(module: Any) -> None:
    """For good."""
    for parameter, stack in module.quantized_stacks.items():
        setattr(module, parameter, stack.widened())
    for hook in module.widening_hooks:
        hook.remove()
    del module.quantized_stacks, module.widening_hooks


def _widen_chosen(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """transformers' usual experts are given each row's choices, which are their only argument of integers."""
    tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)]
    choices = [each for each in tensors if not each.is_floating_point()]
    chosen = choices[0].unique().tolist() if len(choices) == 1 and hasattr(module, "is_concatenated") else None
    for parameter, stack in module.quantized_stacks.items():
        # An index past the last expert means none.
        experts = chosen and [expert for expert in chosen if expert < len(stack.experts)]
        setattr(module, parameter, stack.widened(experts))


def _let_go(module: Any, arguments: Any, output: Any) -> None:
    for parameter, stack in module.quantized_stacks.items():
        setattr(module, parameter, stack.hollow)
