"""Compiles the Triton kernels for real GPUs, with the arguments that Llama-3-8B gives them, and prints what came out.

An argument is a GPU and a type, as in `80:float16`. With a layout, a group size and a number of rows after them, as in
`80:float16:codebook:64:1`, it stands for the kernels of a quantised matrix instead.

It is a program of its own, because a process whose Triton interprets cannot also compile.
"""

import json
import re
import sys

import torch
import triton
from narrow_weights import random_weights
from triton.backends.compiler import GPUTarget

from lorakit.backends.cuda import lora_kernels, narrow_kernels, row_kernels
from lorakit.backends.cuda.tiles import RowTile, TileTerm
from lorakit.backends.torch.matrices import NarrowMatrix


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps a target for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def compile_instead(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    assembly = compiled.asm["ptx"]
    report = {
        "kernel": compiled.name,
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


if __name__ == "__main__":
    lora_kernels.launch = narrow_kernels.launch = row_kernels.launch = compile_instead
    for variant in sys.argv[1:]:
        architecture, dtype, *product = variant.split(":")
        triton.runtime.driver.set_active(AbsentGpu(int(architecture)))
        if product:
            call_narrow_kernels(getattr(torch, dtype), *product)
        else:
            call_each_kernel(getattr(torch, dtype))
