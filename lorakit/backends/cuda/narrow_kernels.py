"""Products with quantised matrices, whose layouts `backends/narrow.py` describes.

A step of few rows is bound by reading the weights, so a kernel widens them in its registers. A long
prompt is bound by arithmetic, so a slab of them is widened once and cuBLAS multiplies it. Either way
a weight is computed in float32 and rounded once to the inputs' type, as on the reference backend.

There are no atomics, and nothing is tuned at run time or read by the host, so a graph can hold it.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from lorakit.backends.cuda.buckets import MOST_ROWS
from lorakit.backends.cuda.launching import launch
from lorakit.backends.narrow import AffineWeights, CodebookWeights, NarrowWeights
from lorakit.backends.torch.matrices import NarrowMatrix

# What a program takes at a time.
_TILE_ROWS = (16, 32, 64)
OUTPUTS = tl.constexpr(64)
INPUTS = tl.constexpr(128)
_SUMS = tl.constexpr(1024)
# A matrix has too few blocks of outputs to occupy the GPU, so its inputs are split among programs.
_ENOUGH_PROGRAMS = 512
_LEAST_SPLIT_INPUTS = 512
_MOST_PARTIAL_ROWS = 128  # a tile's rows times its splits. Each is written and read again in float32
# Shorter runs have so many scales that reading them ahead would overflow shared memory.
_LEAST_PIPELINED_RUN = 16
_SLAB_WEIGHTS = 2**25

# A product with each of these numbers of rows compiles all that a matrix will ever need.
ROWS_OF_EACH_KERNEL = (*_TILE_ROWS, MOST_ROWS + 1)


def multiply(inputs: torch.Tensor, matrix: NarrowMatrix) -> torch.Tensor:
    """[rows, inputs] to [rows, outputs], both of the matrix's `dtype`."""
    outputs = inputs.new_empty(len(inputs), matrix.shape[0])
    first = 0
    for part in matrix.parts:
        own = slice(first, first + part.shape[0])
        bias = _slice_of(matrix.bias, own)
        if isinstance(part, torch.Tensor):
            _multiply_wide(inputs, part, bias, outputs[:, own])
        elif len(inputs) <= MOST_ROWS:
            _multiply_narrow(_in_stored_order(inputs, part), part, bias, outputs[:, own])
        else:
            _multiply_slabs(_in_stored_order(inputs, part), part, bias, outputs[:, own])
        first = own.stop
    return outputs


def _slice_of(bias: torch.Tensor | None, outputs: slice) -> torch.Tensor | None:
    return None if bias is None else bias[outputs]


def _in_stored_order(inputs: torch.Tensor, part: NarrowWeights) -> torch.Tensor:
    if isinstance(part, AffineWeights) and part.order is not None:
        return inputs.index_select(1, part.order)
    return inputs.contiguous()


def _multiply_wide(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    if bias is None:
        torch.mm(inputs, weight.T, out=out)
    else:
        torch.addmm(bias, inputs, weight.T, out=out)


def _multiply_narrow(
    inputs: torch.Tensor,
    part: NarrowWeights,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows = len(inputs)
    tile_rows = next((height for height in _TILE_ROWS if rows <= height), _TILE_ROWS[-1])
    blocks = triton.cdiv(part.outputs, OUTPUTS.value)
    most_splits = min(
        triton.cdiv(_ENOUGH_PROGRAMS, blocks),
        triton.cdiv(part.inputs, _LEAST_SPLIT_INPUTS),
        _MOST_PARTIAL_ROWS // tile_rows,
    )
    split_width = triton.cdiv(part.inputs, most_splits * INPUTS.value) * INPUTS.value
    splits = triton.cdiv(part.inputs, split_width)
    partial = inputs.new_empty(rows, splits, part.outputs, dtype=torch.float32)
    arguments = arguments_of(part)
    launch(
        _narrow_product,
        (triton.cdiv(rows, tile_rows), blocks, splits),
        *(inputs, partial, rows, part.outputs),
        tile_rows=tile_rows,
        split_width=split_width,
        num_stages=stages_for(arguments["run"]),
        **arguments,
    )
    grid = rows, triton.cdiv(part.outputs, _SUMS.value)
    launch(_sum_splits, grid, partial, bias, out, part.outputs, out.stride(0), splits=splits)


def _multiply_slabs(
    inputs: torch.Tensor,
    part: NarrowWeights,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    # Whole blocks, so that each slab's outputs start as aligned as cuBLAS's fast kernels need.
    step = max(1, _SLAB_WEIGHTS // (part.inputs * OUTPUTS.value)) * OUTPUTS.value
    slab = inputs.new_empty(min(step, part.outputs), part.inputs)
    for first in range(0, part.outputs, step):
        own = slice(first, min(first + step, part.outputs))
        count = own.stop - first
        grid = triton.cdiv(count, OUTPUTS.value), triton.cdiv(part.inputs, INPUTS.value)
        launch(_widen, grid, slab, first, own.stop, **arguments_of(part))
        _multiply_wide(inputs, slab[:count], _slice_of(bias, own), out[:, own])


def stages_for(run: int) -> int:
    """How many blocks of weights a program has on their way from memory."""
    return 3 if run >= _LEAST_PIPELINED_RUN else 1


def arguments_of(part: NarrowWeights) -> dict[str, Any]:
    """For `widened`, which takes a part that has neither values nor zeros for FP8."""
    is_one_group = part.group_size == part.inputs
    return {
        "codes": part.codes,
        "scales": part.scales,
        "values": part.values if isinstance(part, CodebookWeights) else None,
        "zeros": part.zeros if isinstance(part, AffineWeights) else None,
        "width": part.inputs,
        "bits": part.bits,
        "group_size": part.group_size,
        "run": INPUTS.value if is_one_group else math.gcd(part.group_size, INPUTS.value),
    }


@triton.jit(do_not_specialize=["rows"])
def _narrow_product(
    inputs, partial, rows, outputs, codes, scales, values, zeros,
    width: tl.constexpr, bits: tl.constexpr, group_size: tl.constexpr, run: tl.constexpr,
    tile_rows: tl.constexpr, split_width: tl.constexpr,
):  # fmt: skip
    """partial[row, split, output] = weights[output, split's columns] @ inputs[row, split's columns]

    The weights are on the left, the only side that Hopper's tensor cores take from registers.
    """
    row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[None, :]
    output = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    split = tl.program_id(2)
    is_row = row < rows
    is_output = output < outputs
    total = tl.zeros((OUTPUTS, tile_rows), tl.float32)
    for step in range(split_width // INPUTS):
        block = split * (split_width // INPUTS) + step
        left = widened(codes, scales, values, zeros, output, is_output, block, width, bits, group_size, run)
        column = block * INPUTS + tl.arange(0, INPUTS)[:, None]
        right = tl.load(inputs + row * width + column, is_row & (column < width), 0.0)
        total = tl.dot(left.to(right.dtype), right, total)
    tl.store(partial + (row * tl.num_programs(2) + split) * outputs + output, total, is_row & is_output)


@triton.jit
def _sum_splits(partial, bias, out, outputs, stride, splits: tl.constexpr):
    row = tl.program_id(0)
    output = tl.program_id(1) * _SUMS + tl.arange(0, _SUMS)
    inside = output < outputs
    total = tl.zeros((_SUMS,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(partial + (row * splits + split) * outputs + output, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + output, inside, 0.0).to(tl.float32)
    tl.store(out + row * stride + output, total, inside)


@triton.jit(do_not_specialize=["first", "stop"])
def _widen(
    slab, first, stop, codes, scales, values, zeros,
    width: tl.constexpr, bits: tl.constexpr, group_size: tl.constexpr, run: tl.constexpr,
):  # fmt: skip
    """Writes the weights of the outputs from `first` to `stop`, with their columns as they are stored."""
    slab_row = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    output = first + slab_row
    is_output = output < stop
    block = tl.program_id(1)
    weights = widened(codes, scales, values, zeros, output, is_output, block, width, bits, group_size, run)
    column = block * INPUTS + tl.arange(0, INPUTS)[None, :]
    tl.store(slab + slab_row * width + column, weights, is_output & (column < width))


@triton.jit
def widened(
    codes, scales, values, zeros, output, is_output, block,
    width: tl.constexpr, bits: tl.constexpr, group_size: tl.constexpr, run: tl.constexpr,
):  # fmt: skip
    """Float32 [OUTPUTS, INPUTS], for one block of columns. Zero beyond the matrix.

    No `run` of columns crosses from one group into the next, so a scale is read once for each.
    """
    code = _codes(codes, output, is_output, block, width, bits)
    run_start = block * INPUTS + tl.arange(0, INPUTS // run)[None, :] * run
    group = output * ((width + group_size - 1) // group_size) + run_start // group_size
    is_group = is_output & (run_start < width)
    if values is not None:
        level = _look_up(values, code)
    elif zeros is not None:
        zero = tl.load(zeros + group, is_group, 0).to(tl.int32)
        level = _offset_float(code) - _by_column(_offset_float(zero), run)
    else:
        level = _e4m3(code)
    weights = level * _by_column(tl.load(scales + group, is_group, 0.0), run)
    if width % run != 0:
        # What stands beyond the row could overflow float16, and infinity times zero is NaN.
        column = block * INPUTS + tl.arange(0, INPUTS)[None, :]
        weights = tl.where(column < width, weights, 0.0)
    return weights


@triton.jit
def _codes(codes, output, is_output, block, width: tl.constexpr, bits: tl.constexpr):
    block_bytes: tl.constexpr = INPUTS * bits // 8
    row_bytes: tl.constexpr = (width * bits + 7) // 8
    byte = block * block_bytes + tl.arange(0, block_bytes)[None, :]
    code = tl.load(codes + output * row_bytes + byte, is_output & (byte < row_bytes), 0).to(tl.int32)
    if bits == 4:
        code = tl.interleave(code & 15, code >> 4)
    return code


@triton.jit
def _by_column(by_run, run: tl.constexpr):
    repeated = tl.broadcast_to(by_run[:, :, None], (OUTPUTS, INPUTS // run, run))
    return tl.reshape(repeated, (OUTPUTS, INPUTS))


@triton.jit
def _look_up(values, code):
    """A flat gather is one read of shared memory for each code.

    One by rows compiles to eight shuffles, and a plain load is pipelined through 100 KB of buffers.
    """
    table = tl.load(values + tl.arange(0, 16))
    levels = tl.gather(table, tl.reshape(code, (OUTPUTS * INPUTS,)), 0)
    return tl.reshape(levels, (OUTPUTS, INPUTS))


@triton.jit
def _offset_float(code):
    """2 ** 23 + code, made from its bits. A conversion costs a GPU several times as much."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(code):
    """Ampere has no FP8. The same fields in a float16 give 1/256 of the value, for subnormals too."""
    fields = ((code & 0x80) << 8) | ((code & 0x7F) << 7)
    return fields.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
