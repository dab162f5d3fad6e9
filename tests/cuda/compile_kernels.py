"""Compiles the Triton kernels for real GPUs, with the arguments that Llama-3-8B gives them, and prints what came out.

An argument is a GPU and a type, as in `80:float16`. With a layout, a group size and a number of rows after them, as in
`80:float16:codebook:64:1`, it stands for the kernels of a quantised matrix instead. `90:bfloat16:experts:whole:1`
stands for those of experts, whole or in a layout, on so many rows, and `90:float32:state` for recurrent layers'.

It is a program of its own, because a process whose Triton interprets cannot also compile.
"""

import json
import re
import sys
import warnings
from functools import partial

import torch
import triton
from narrow_weights import random_weights
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from lorakit.backends.cuda import expert_kernels, lora_kernels, narrow_kernels, row_kernels, state_kernels
from lorakit.backends.cuda.tiles import RowTile, TileTerm
from lorakit.backends.torch.matrices import NarrowMatrix, TorchMatrix
from lorakit.backends.torch.recurrence import ScanInputs


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps a target for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def compile_instead(variant, kernel, grid, *arguments, **constants):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
    assembly = compiled.asm["ptx"]
    report = {
        "variant": variant,
        "kernel": compiled.name,
        "warnings": [str(each.message) for each in caught if each.category is UserWarning],
        "target": re.search(r"\.target (sm_\d+)", assembly)[1],
        "binary_bytes": len(compiled.asm["cubin"]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma" in assembly,
        # Weights that were read two bytes at a time would waste most of the GPU's bandwidth.
        "narrow_loads": len(re.findall(r"ld\.global\.b16", assembly)),
    }
    print(json.dumps(report))


def call_each_kernel(dtype):
    def narrow(*shape):
        return torch.empty(shape, dtype=dtype)

    tiles, terms = (torch.empty(8, len(each._fields), dtype=torch.long) for each in (RowTile, TileTerm))
    lora_kernels.add_lora(narrow(8, 4096), narrow(8, 6144), lora_kernels.LoraTables(tiles, terms, 8, 48), 3)
    row_kernels.add_norm(torch.empty(8, 4096), narrow(8, 4096), 1.0, torch.empty(4096), 1e-5, narrow(8, 4096))
    heads = narrow(8, 6144)[:, :4096]
    row_kernels.add_norm(heads, None, 1.0, torch.empty(128), 1e-5, heads)
    row_kernels.gated_activation(narrow(8, 2 * 14336), is_silu=dtype == torch.bfloat16)
    turns, slots = torch.empty(8, 64), torch.empty(8, dtype=torch.long)
    row_kernels.rotate_and_store(narrow(8, 48, 128), turns, turns, slots, narrow(2, 4, 16, 8, 128))


def call_narrow_kernels(dtype, kind, group_size, rows):
    weights = random_weights(kind, 64, 4096, int(group_size))
    matrix = NarrowMatrix((weights,), torch.empty(64, dtype=dtype), dtype)
    narrow_kernels.multiply(torch.empty(int(rows), 4096, dtype=dtype), matrix)


def call_expert_kernels(dtype, kind, rows):
    """At gpt-oss's sizes."""
    rows, width, active = int(rows), 2880, 4
    bias = torch.empty(width, dtype=dtype)
    if kind == "whole":
        matrix = TorchMatrix(torch.empty(width, width, dtype=dtype), bias)
    else:
        matrix = NarrowMatrix((random_weights(kind, 64, width, 32),), bias, dtype)
    chosen, inputs = torch.empty(rows, active, dtype=torch.long), torch.empty(rows, width, dtype=dtype)
    groups = expert_kernels.group(chosen, 32)
    outputs = expert_kernels.multiply(inputs, expert_kernels.ExpertMatrices([matrix] * 32, inputs.device), groups)
    if kind == "whole" and rows == 1:
        tiles, terms = (torch.empty(8, len(each._fields), dtype=torch.long) for each in (RowTile, TileTerm))
        tables = lora_kernels.by_row(lora_kernels.LoraTables(tiles, terms, 8, 48), rows)
        lora_kernels.add_lora(inputs, outputs, tables, 3, chosen)
        row_kernels.gated_activation(outputs, is_silu=True, is_interleaved=True, clamp=(7.0, 1.702))
        expert_kernels.mix(outputs, torch.empty(rows, active), inputs, inputs[:, :1])


def call_state_kernels():
    """At Qwen3.5's sizes, and Granite's."""
    scanner = state_kernels.KernelScanner(torch.empty(8, 5, dtype=torch.long), torch.empty(24, 2, dtype=torch.long))
    scanner.convolve(torch.empty(8, 8224)[:, :6144], torch.empty(6144, 4), torch.empty(2, 3, 6144))
    for heads, key_heads, value_size, is_delta in [(16, 16, 128, True), (48, 1, 64, False)]:
        keys, by_head = torch.empty(8, key_heads, 128), torch.empty(8, heads)
        inputs = ScanInputs(keys, keys, torch.empty(8, heads, value_size), by_head, by_head, is_delta)
        scanner.scan(inputs, torch.empty(2, heads, value_size, 128))


def compile_variant(variant):
    architecture, dtype, *product = variant.split(":")
    triton.runtime.driver.set_active(AbsentGpu(int(architecture)))
    KernelInterface.__getitem__ = lambda kernel, grid: partial(compile_instead, variant, kernel, grid)
    if product == ["state"]:
        call_state_kernels()
    elif "experts" in product:
        call_expert_kernels(getattr(torch, dtype), *product[1:])
    elif product:
        call_narrow_kernels(getattr(torch, dtype), *product)
    else:
        call_each_kernel(getattr(torch, dtype))


if __name__ == "__main__":
    for variant in sys.argv[1:]:
        compile_variant(variant)
