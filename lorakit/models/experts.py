"""Finds a mixture's router and experts in a checkpoint, and packs them an expert at a time.

Files have either a module for each projection of each expert, or one 3-D tensor for each projection
of all the experts. Adapters see the first form in both cases, under the names that transformers has now.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from lorakit.backends.protocol import ExpertsStyle
from lorakit.lora.experts.names import CURRENT_LEAVES
from lorakit.models.checkpoint import Checkpoint, StoredModule
from lorakit.models.packing import Packed, Packer

# The renamings for files in which an expert's projections are w1, w2 and w3.
NUMBERED_LEAVES = tuple((rf"(?<=\d)\.{leaf}$", f".{older}") for older, leaf in CURRENT_LEAVES.items())


@dataclass(frozen=True)
class ExpertsShape:
    experts: int
    hidden_size: int
    intermediate_size: int  # of one expert
    has_bias: bool = False  # the router too
    is_transposed: bool = False  # the 3-D tensors are [experts, inputs, outputs]
    # In files they may be so, though they are not in transformers. Their shapes tell.
    may_be_stored_transposed: bool = False


@dataclass(frozen=True)
class ExpertNames:
    router: str
    experts: str
    # Patterns with their replacements, which turn these names into those of published files.
    renamings: tuple[tuple[str, str], ...] = ()
    router_is_linear: bool = False  # a module that bitsandbytes quantises, and no bare parameter

    def older(self, name: str) -> str:
        for pattern, replacement in self.renamings:
            name = re.sub(pattern, replacement, name)
        return name


class StoredRouter(StoredModule):
    """A router whose weight is a bare parameter in transformers, and no linear layer."""


class ExpertModule(StoredModule):
    """One projection of one expert."""


@dataclass(frozen=True, kw_only=True)
class StoredExpert(ExpertModule):
    """Some of one expert's outputs in a 3-D tensor. `name` is the tensor's whole key.

    A quantised tensor has *twins*, whose keys are that with a suffix, and which also have the experts first.
    """

    expert: int
    first_output: int
    tensor_shape: tuple[int, int, int]  # experts, outputs, inputs

    @property
    def all_outputs(self) -> int:
        return self.tensor_shape[1]

    @property
    def rows(self) -> slice:
        return slice(self.first_output, self.first_output + self.outputs)

    def has_twin(self, suffix: str) -> bool:
        return self.name + suffix in self.checkpoint

    def read_twin(self, suffix: str, dtypes: Sequence[torch.dtype], shape: Sequence[int]) -> torch.Tensor:
        """This expert's part, which has `shape`."""
        stored_shape = self.checkpoint.shape_of(self.name + suffix)
        needed = [self.tensor_shape[0], *shape]
        if stored_shape != needed:
            raise self.damaged(suffix, f"has the shape {stored_shape}, where {needed} is needed")
        part = self.checkpoint.read_rows(self.name + suffix, self.expert, 1)[0]
        if part.dtype not in dtypes:
            raise self.damaged(suffix, f"is {part.dtype}, not {dtypes[0]}".replace("torch.", ""))
        return part

    def _key(self, leaf: str) -> str:
        return self.name + leaf

    def whole(self) -> torch.Tensor:
        experts, outputs, inputs = self.tensor_shape
        if self.is_transposed:
            self.checkpoint.check(self.name, experts, inputs, outputs)
        else:
            self.checkpoint.check(self.name, experts, outputs, inputs)
        return self._rows(0, self.outputs)

    def reread(self, first: int, count: int) -> torch.Tensor | None:
        return self._rows(first, count) if self.checkpoint.is_unchanged(self.name) else None

    def _rows(self, first: int, count: int) -> torch.Tensor:
        matrix = self.checkpoint.read_rows(self.name, self.expert, 1)[0]
        if self.is_transposed:
            matrix = matrix.T
        return matrix[self.first_output + first :][:count].contiguous()


def has_stack(checkpoint: Checkpoint, name: str) -> bool:
    """Whether the files have this 3-D tensor, whole or as MXFP4."""
    return name in checkpoint or f"{name}_blocks" in checkpoint


def pack_router(packer: Packer, names: ExpertNames, shape: ExpertsShape) -> Packed:
    """It is never rounded: it is small, and a small error in it can choose another expert."""
    checkpoint = packer.checkpoint
    stored_name = names.router if checkpoint.has_matrix(names.router) else names.older(names.router)
    module = packer.stored_module(stored_name, shape.experts, shape.hidden_size)
    if not names.router_is_linear:
        module = StoredRouter(**vars(module))
    biases = {}
    if shape.has_bias:
        biases[names.router] = checkpoint.read(f"{stored_name}.bias", shape.experts)
    return packer.stack({names.router: module}, biases, exactly=True)


def pack_experts(packer: Packer, names: ExpertNames, shape: ExpertsShape, style: ExpertsStyle) -> Packed:
    """The result's site is the first expert's first."""
    inner = shape.intermediate_size
    gate_and_up = {"gate_up_proj": 2 * inner} if style.is_interleaved else {"gate_proj": inner, "up_proj": inner}
    gate_ups = _pack_each(packer, names, shape, "gate_up_proj", gate_and_up, shape.hidden_size)
    downs = _pack_each(packer, names, shape, "down_proj", {"down_proj": shape.hidden_size}, inner)
    # Packed in turn, so that an expert's two sites are neighbours.
    with packer.checkpoint.kept_open():
        pairs = list(zip(gate_ups, downs, strict=True))
    matrices = [(gate_up.weights, down.weights) for gate_up, down in pairs]
    return Packed(packer.backend.pack_experts(matrices, style), pairs[0][0].site)


def _pack_each(
    packer: Packer,
    names: ExpertNames,
    shape: ExpertsShape,
    fused_leaf: str,
    outputs: dict[str, int],
    inputs: int,
) -> Iterator[Packed]:
    """One product for each expert. It stacks the projections in `outputs`, as the 3-D tensor `fused_leaf` does."""
    checkpoint = packer.checkpoint
    fused_name = f"{names.experts}.{fused_leaf}"
    fused_key = next((key for key in (fused_name, names.older(fused_name)) if has_stack(checkpoint, key)), None)
    all_outputs = sum(outputs.values())
    is_stored_transposed = shape.is_transposed
    if fused_key and shape.may_be_stored_transposed:
        is_stored_transposed = checkpoint.shape_of(fused_key) != [shape.experts, all_outputs, inputs]
    fused_bias = checkpoint.read(f"{fused_name}_bias", shape.experts, all_outputs) if shape.has_bias else None
    for expert in range(shape.experts):
        modules = {}
        biases = {}
        first = 0
        for leaf, size in outputs.items():
            name = f"{names.experts}.{expert}.{leaf}"
            module = ExpertModule(checkpoint, name, size, inputs, packer.backend.dtype)
            if fused_key:
                module = StoredExpert(
                    checkpoint,
                    fused_key,
                    size,
                    inputs,
                    module.dtype,
                    is_stored_transposed,
                    expert=expert,
                    first_output=first,
                    tensor_shape=(shape.experts, all_outputs, inputs),
                )
            elif not checkpoint.has_matrix(name):
                module = replace(module, name=names.older(name))
            modules[name] = module
            if fused_bias is not None:
                biases[name] = fused_bias[expert, first : first + size]
            first += size
        packed = packer.stack(modules, biases)
        for name in modules:
            packer.targets[name] = replace(packer.targets[name], stack=fused_leaf, transposed=shape.is_transposed)
        yield packed
