"""Tells whether a tensor is what it was at an earlier load, without moving it from its device."""

from functools import cache

import torch
from torch.nn import functional

from lorakit.lora.fingerprint import Fingerprint

_WORDS_IN_A_RUN = 4096
_RUNS_AT_ONCE = 2048  # their products take 64 MiB, on a device that a trainer may have nearly filled


def checksum(tensor: torch.Tensor) -> tuple[object, ...]:
    values = tensor.detach()
    hashed = values if values.is_cpu else sums_of_runs(values)
    return values.dtype, values.shape, Fingerprint.of(hashed).digest


def sums_of_runs(values: torch.Tensor) -> torch.Tensor:
    """Of its 32-bit words, each times a random factor for its place, modulo 2^64.

    Integers sum to the same in any order. A change leaves its run's sum alone with a chance of about 2^-32 at most.
    """
    factors = _factors(values.device)
    run_bytes = _WORDS_IN_A_RUN * torch.int32.itemsize
    sums = []
    for part in values.contiguous().view(-1).view(torch.uint8).split(_RUNS_AT_ONCE * run_bytes):
        if len(part) % run_bytes or part.storage_offset() % torch.int32.itemsize:
            part = functional.pad(part, (0, -len(part) % run_bytes))  # which also aligns it
        words = part.view(torch.int32).view(-1, _WORDS_IN_A_RUN)
        sums.append((words * factors).sum(1))
    return torch.cat(sums)


@cache
def _factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(2**62, (_WORDS_IN_A_RUN,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)  # odd, so that a change to one word always shows
