"""The products of a mixture of experts, with the rows that chose an expert multiplied together.

A *choice* is one row's use of one expert, and has the number row * active + its place among the row's.
The host never learns what was chosen: grids are sized for the most work that the rows can make, and
programs that find none return. So a graph can hold it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from lorakit.backends.cuda.adapter import ALIGNMENT
from lorakit.backends.cuda.launching import launch
from lorakit.backends.cuda.lora_kernels import aligned_pointer
from lorakit.backends.cuda.narrow_kernels import INPUTS, OUTPUTS, arguments_of, stages_for, widened
from lorakit.backends.cuda.narrow_parts import layout_of
from lorakit.backends.narrow import AffineWeights, Weights
from lorakit.backends.torch.matrices import AnyMatrix, NarrowMatrix

# The choices that a program multiplies. In a step of few rows, few share an expert.
_SHORT_TILE = 16
_TALL_TILE = 64
_MOST_SHORT_TILE_ROWS = 64
_SCANNED_CHOICES = tl.constexpr(1024)
_MIXED_COLUMNS = tl.constexpr(512)


class Groups(NamedTuple):
    """The choices of one step, by expert."""

    members: torch.Tensor  # int32 [experts, rows], in ascending order, and junk beyond each count
    counts: torch.Tensor  # int32 [experts]
    active: int


@dataclass(frozen=True)
class _Launch:
    """One part of each expert's matrix that has a part of this layout in this place."""

    first_output: int
    outputs: int
    # The kernel's. In the place of each of a part's tensors is a table of addresses, with 0 for other experts.
    arguments: dict[str, Any]


class ExpertMatrices:
    """One projection of all of a layer's experts. The kernels find each by its address, so nothing is copied."""

    def __init__(self, matrices: Sequence[AnyMatrix], device: torch.device) -> None:
        self.outputs = matrices[0].shape[0]
        self._experts = len(matrices)
        self._device = device
        self._addressed: list[torch.Tensor] = []  # which must outlive the tables
        alike: dict[tuple[int, int, object], dict[int, dict[str, Any]]] = {}
        for expert, matrix in enumerate(matrices):
            first = 0
            for part in matrix.parts if isinstance(matrix, NarrowMatrix) else (matrix.weight,):
                outputs = part.shape[0]
                bias = None if matrix.bias is None else matrix.bias[first : first + outputs]
                kind = first, outputs, (layout_of(part), bias is None)
                alike.setdefault(kind, {})[expert] = _arguments_of(part) | {"bias": bias}
                first += outputs
        self.launches = [_Launch(first, outputs, self._tables(parts)) for (first, outputs, _), parts in alike.items()]
        # Matrices that agree in this run the same compiled kernels.
        self.outline = matrices[0].shape, tuple(alike)

    def _tables(self, parts: dict[int, dict[str, Any]]) -> dict[str, Any]:
        arguments = dict(next(iter(parts.values())))
        for name in [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]:
            addresses = [0] * self._experts
            for expert, own in parts.items():
                addresses[expert] = self._address_of(own[name])
            arguments[name] = torch.tensor(addresses, device=self._device)
        return arguments

    def _address_of(self, tensor: torch.Tensor) -> int:
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self._addressed.append(tensor)
        return tensor.data_ptr()


def _arguments_of(part: Weights) -> dict[str, Any]:
    if isinstance(part, torch.Tensor):
        unused = dict.fromkeys(("scales", "values", "zeros", "order", "bits", "group_size"))
        return unused | {"codes": part, "width": part.shape[1], "run": INPUTS.value}
    return arguments_of(part) | {"order": part.order if isinstance(part, AffineWeights) else None}


def group(chosen: torch.Tensor, experts: int) -> Groups:
    """`chosen` is contiguous [rows, active], and no row has an expert twice."""
    rows, active = chosen.shape
    members = chosen.new_empty(experts, rows, dtype=torch.int32)
    counts = chosen.new_empty(experts, dtype=torch.int32)
    launch(_group, (experts,), chosen, members, counts, rows, active=active)
    return Groups(members, counts, active)


def multiply(inputs: torch.Tensor, matrices: ExpertMatrices, groups: Groups) -> torch.Tensor:
    """From contiguous inputs for each row, or for each choice, to [choices, outputs]."""
    experts, rows = groups.members.shape
    choices = rows * groups.active
    out = inputs.new_empty(choices, matrices.outputs)
    tile_rows = _SHORT_TILE if rows <= _MOST_SHORT_TILE_ROWS else _TALL_TILE
    # An expert has at most one tile that is not full.
    most_tiles = min(choices, choices // tile_rows + experts)
    for part in matrices.launches:
        launch(
            _expert_product,
            (most_tiles, triton.cdiv(part.outputs, OUTPUTS.value)),
            *(inputs, out[:, part.first_output :], groups.members, groups.counts, rows),
            outputs=part.outputs,
            stride=matrices.outputs,
            experts=experts,
            padded_experts=triton.next_power_of_2(experts),
            choices_per_input=choices // len(inputs),
            tile_rows=tile_rows,
            num_stages=stages_for(part.arguments["run"]),
            **part.arguments,
        )
    return out


def mix(
    results: torch.Tensor,
    weights: torch.Tensor,
    shared: torch.Tensor | None,
    shared_gate: torch.Tensor | None,
) -> torch.Tensor:
    """The weighted sum of each row's `results`, [choices, width], and of a shared expert's. All are contiguous."""
    rows, active = weights.shape
    width = results.shape[1]
    out = results.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _MIXED_COLUMNS.value)
    launch(_mix, grid, results, weights, shared, shared_gate, out, width=width, active=active)
    return out


@triton.jit(do_not_specialize=["rows"])
def _group(chosen, members, counts, rows, active: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    first = 0
    while first < rows * active:
        choice = first + tl.arange(0, _SCANNED_CHOICES)
        is_member = tl.load(chosen + choice, choice < rows * active, -1) == expert
        ones = is_member.to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(ones, 0) - 1, choice, is_member)
        count += tl.sum(ones, 0)
        first += _SCANNED_CHOICES
    tl.store(counts + expert, count)


@triton.jit
def _tensor_of(table, expert, element: tl.constexpr):
    """From a table of addresses, the start of one expert's tensor."""
    return aligned_pointer(tl.load(table + expert), element)


@triton.jit(do_not_specialize=["rows"])
def _expert_product(
    inputs, out, members, counts, rows, codes, scales, values, zeros, order, bias,
    width: tl.constexpr, bits: tl.constexpr, group_size: tl.constexpr, run: tl.constexpr,
    outputs: tl.constexpr, stride: tl.constexpr, experts: tl.constexpr, padded_experts: tl.constexpr,
    choices_per_input: tl.constexpr, tile_rows: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's choices, for one block of outputs. Tiles are numbered expert after expert."""
    tile = tl.program_id(0)
    every = tl.arange(0, padded_experts)
    tile_counts = (tl.load(counts + every, every < experts, 0) + tile_rows - 1) // tile_rows
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    # A spare tile has no expert, and an expert with another layout has another launch.
    if tl.load(codes + expert, expert < experts, 0) != 0:
        first_tile = tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
        member = (tile - first_tile) * tile_rows + tl.arange(0, tile_rows)[None, :]
        is_member = member < tl.load(counts + expert)
        choice = tl.load(members + expert * rows + member, is_member, 0).to(tl.int64)
        own_inputs = inputs + choice // choices_per_input * width
        output = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        is_output = output < outputs

        element: tl.constexpr = inputs.dtype.element_ty
        own_codes = _tensor_of(codes, expert, element if scales is None else tl.uint8)
        own_scales = None if scales is None else _tensor_of(scales, expert, tl.float32)
        own_values = None if values is None else _tensor_of(values, expert, tl.float32)
        own_zeros = None if zeros is None else _tensor_of(zeros, expert, tl.uint8)
        own_order = None if order is None else _tensor_of(order, expert, tl.int64)
        total = tl.zeros((OUTPUTS, tile_rows), tl.float32)
        for block in range((width + INPUTS - 1) // INPUTS):
            column = block * INPUTS + tl.arange(0, INPUTS)
            is_column = column < width
            if scales is None:  # a whole matrix, whose weights stand in the place of codes
                left = tl.load(own_codes + output * width + column[None, :], is_output & is_column[None, :], 0.0)
            else:
                left = widened(
                    own_codes, own_scales, own_values, own_zeros, output, is_output, block,
                    width, bits, group_size, run,
                ).to(element)  # fmt: skip
            place = column if order is None else tl.load(own_order + column, is_column, 0)
            right = tl.load(own_inputs + place[:, None], is_member & is_column[:, None], 0.0)
            total = tl.dot(left, right, total)
        if bias is not None:
            total += tl.load(_tensor_of(bias, expert, element) + output, is_output, 0.0).to(tl.float32)
        tl.store(out + choice * stride + output, total, is_member & is_output)


@triton.jit
def _mix(results, weights, shared, shared_gate, out, width: tl.constexpr, active: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _MIXED_COLUMNS + tl.arange(0, _MIXED_COLUMNS)
    inside = column < width
    total = tl.zeros((_MIXED_COLUMNS,), tl.float32)
    for place in tl.static_range(active):
        choice = row * active + place
        total += tl.load(weights + choice) * tl.load(results + choice * width + column, inside, 0.0).to(tl.float32)
    if shared is not None:
        own = tl.load(shared + row * width + column, inside, 0.0).to(tl.float32)
        if shared_gate is not None:
            own *= tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
        total += own
    tl.store(out + row * width + column, total, inside)
