"""Tells whether two tensors are equal when only one of them is still at hand."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import xxhash

# Few enough to stay in the processor's cache from one pass over them to the next.
_ELEMENTS_AT_ONCE = 2**18
# How far apart bfloat16 and float16 can put one number.
_RELATIVE_ROUNDING = 2**-7
_LEAST_ROUNDING = 2**-23


@dataclass(frozen=True)
class Fingerprint:
    dtype: torch.dtype
    shape: torch.Size
    digest: bytes

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        return cls(values.dtype, values.shape, xxhash.xxh3_128_digest(bytes_of(values).data))

    def matches(self, matrix: torch.Tensor) -> bool:
        """Whether it has exactly the same values, in any type."""
        if matrix.shape != self.shape:
            return False
        digest = xxhash.xxh3_128()
        for rows in matrix.split(max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])):
            converted = rows.to(self.dtype)
            if converted is not rows and not is_rounded_from(rows, converted):
                return False
            digest.update(bytes_of(converted).data)
        return digest.digest() == self.digest


def is_rounded_from(values: torch.Tensor, original: torch.Tensor) -> bool:
    # numpy compares several times as fast as torch.equal.
    return bool((bytes_of(values) == bytes_of(original.to(values.dtype))).all())


def is_within_rounding(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the two can be the same values, each rounded to a 16-bit type of its own."""
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second, rtol=_RELATIVE_ROUNDING, atol=_LEAST_ROUNDING, equal_nan=True)


def bytes_of(values: torch.Tensor) -> np.ndarray:
    return values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
