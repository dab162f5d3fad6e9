"""Runs the operations of one step on both the CUDA pass and the reference pass, and compares them."""

from dataclasses import replace
from typing import Any

import torch

from lorakit.backends.cuda.experts import CudaExperts
from lorakit.backends.cuda.inputs import StepInputs
from lorakit.backends.cuda.narrow_parts import layout_of
from lorakit.backends.cuda.operations import CudaPass, CudaRows
from lorakit.backends.protocol import AttentionStyle
from lorakit.backends.recurrence import Scan, ShortConvolution
from lorakit.backends.torch.matrices import AnyMatrix, NarrowMatrix, TorchMatrix
from lorakit.backends.torch.operations import TorchNorm
from lorakit.backends.torch.reference import ReferencePass

# Of a row's length. Rounding to bfloat16 gives about a tenth of this, and a fault far more.
_TOLERANCE = 0.05
# Where scores are huge, one key that rounds the other way moves a head's whole result. That is
# rare, so it is allowed of a row, and not of the mean.
_ATTENTION_TOLERANCE = 0.25
# A row of fewer outputs, such as a shared expert's gate, is too often nearly zero. The rounding of its
# partial sums would then look like a fault.
LEAST_JUDGED_OUTPUTS = 4


class MismatchError(Exception):
    """The GPU's result is not the reference's."""


class Lockstep:
    """A pass that repeats an operation on the reference pass, the first time that it has these shapes.

    Both start from the same rows, so rounding does not add up, and a mismatch names its operation.
    """

    def __init__(self, inputs: StepInputs, state: torch.Tensor | None) -> None:
        """`state` is a copy of the slots that the step uses, for the reference pass to overwrite."""
        # By site, one of each shape and layout.
        self.matrices: dict[int, AnyMatrix] = {}
        self.mixtures: dict[int, CudaExperts] = {}
        self.styles: list[AttentionStyle] = []
        self._cache = inputs.buffers.cache
        self._state = state
        self._ops = CudaPass(inputs)
        self._reference = ReferencePass(inputs.batch, replace(self._cache.for_torch(), state=state))
        self._checked: set[tuple[object, ...]] = set()

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: self._call(name, arguments)

    def _call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        operation = getattr(self._ops, name)
        signature = (name, *map(_outline, arguments))
        if name == "normalize":
            signature += arguments[3:]  # which heads
        if signature in self._checked:
            return operation(*arguments)
        self._checked.add(signature)
        self._note(name, arguments)
        if name == "linear" and _is_thin_and_narrow(arguments[1]):
            return operation(*arguments)  # the self-check tries it on more rows than a step may have

        copies = [each.for_torch() if isinstance(each, CudaRows) else each for each in arguments]
        got = operation(*arguments)
        expected = getattr(self._reference, name)(*copies)
        # The arguments too, since some operations work in place.
        for own, other in zip((got, *arguments), (expected, *copies), strict=True):
            if isinstance(own, CudaRows):
                subject = f"{name} on {list(own.values.shape)}"
                compare(subject, own.values, other.values, is_attention=name.endswith("attention"))
        if name == "recur":
            self._compare_states(layer=arguments[1])
        return got

    def _note(self, name: str, arguments: tuple[Any, ...]) -> None:
        if name == "linear":
            _, matrix, site = arguments
            self.matrices[site] = matrix
        if name == "experts":
            experts, first_site = arguments[2:4]
            self.mixtures[first_site] = experts
        self.styles += [each for each in arguments if isinstance(each, AttentionStyle)]

    def _compare_states(self, layer: int) -> None:
        assert self._state is not None
        assert self._cache.state is not None
        expected = self._state[layer]
        compare("the state that recur stores", self._cache.state[layer, : len(expected)], expected)


def _is_thin_and_narrow(matrix: AnyMatrix) -> bool:
    return isinstance(matrix, NarrowMatrix) and matrix.shape[0] < LEAST_JUDGED_OUTPUTS


def _outline(argument: object) -> object:
    """What of an argument decides which kernel runs."""
    match argument:
        case CudaRows():
            return argument.values.shape
        case TorchMatrix() | torch.Tensor():
            return argument.shape
        case NarrowMatrix():
            return tuple((part.shape, layout_of(part)) for part in argument.parts)
        case CudaExperts():
            return argument.gate_ups.outline, argument.downs.outline
        case Scan() | ShortConvolution():
            return type(argument), argument.state_floats
        case TorchNorm():
            return argument.weight.shape
        case AttentionStyle():
            return id(argument)
        case int() | tuple():  # sites, layers, token ids and columns
            return None
    return argument


def compare(
    subject: str,
    got: torch.Tensor,
    expected: torch.Tensor,
    is_attention: bool = False,
    is_thin: bool = False,
) -> None:
    """Each row's error is measured by its own length, or in a thin product by at least a typical row's."""
    lengths = expected.float().norm(dim=1)
    if is_thin:
        lengths = lengths.maximum(lengths.median())
    errors = (got.float() - expected.float()).norm(dim=1) / (lengths + 1e-6)
    # A row that the model's own numbers make infinite, as float16 can, says nothing about a kernel.
    errors = errors[lengths.isfinite()]
    row_tolerance = _ATTENTION_TOLERANCE if is_attention else _TOLERANCE
    if len(errors) and not (errors.mean() <= _TOLERANCE and errors.max() <= row_tolerance):
        raise MismatchError(f"{subject} is off by {float(errors.max()):.0%} in the self-check")
