"""The one way in which a Triton kernel is started."""

from typing import Any

import torch


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    first: torch.Tensor,
    *others: Any,
    **constants: Any,
) -> None:
    if not all(grid):
        return
    # Triton starts a kernel on the thread's current GPU, wherever its tensors are.
    with torch.cuda.device_of(first):
        # Unless it is told to fuse multiplications with additions, Triton 3.9 warns that 3.10 will stop doing so.
        kernel[grid](first, *others, enable_fp_fusion=True, **constants)
