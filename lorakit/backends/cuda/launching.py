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
    # Triton starts a kernel on the thread's current GPU, wherever its tensors are.
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *others, **constants)
