"""Quantised matrices as a backend is handed them, whatever file or library they came from.

Each is [outputs, inputs], and each weight is a code. A row's codes are cut into groups of
`group_size`, of which the last may be shorter, and each group has a scale. The weight is

    CodebookWeights   values[code] * scale      4 bits        NF4, FP4
    AffineWeights     (code - zero) * scale     4 or 8 bits   GPTQ, AWQ, W4A16, W8A16
    Float8Weights     e4m3(code) * scale        8 bits        FP8, by tensor, row or block

with one float32 multiplication. `rows` gives exactly that, and is the oracle for every kernel.
Scales are finite, and may be zero or negative. Every tensor is contiguous.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self, TypeAlias

import torch
from torch.nn import functional

# How many weights are widened at once. It bounds the memory that a large matrix needs.
_SLAB_WEIGHTS = 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class NarrowWeights(ABC):
    inputs: int
    bits: int
    # uint8 [outputs, bytes]. In 4 bits, column 2j is the low half of byte j, and column 2j + 1 is
    # its high half. A row starts at a byte, so an odd row ends with half a byte that means nothing.
    codes: torch.Tensor
    scales: torch.Tensor  # float32 [outputs, groups]
    # From 1 to `inputs`. Published models have 32, 64, 128 or a whole row, but any may come.
    group_size: int
    # A 16-bit type that each weight is then rounded to, as its library does. Only a backend that
    # computes in float32 is asked for this: in the others it is lost in their own rounding.
    rounded_to: torch.dtype | None = None

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def to(self, device: torch.device) -> Self:
        moved = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def rows(self, first: int, count: int) -> torch.Tensor:
        """Float32 [count, inputs], with the inputs in the model's own order."""
        chosen = slice(first, first + count)
        weights = self._levels(chosen) * self._by_column(self.scales[chosen])
        return weights.to(self.rounded_to).float() if self.rounded_to else weights

    def slabs(self) -> Iterator[torch.Tensor]:
        """All of its `rows`, a few megabytes at a time."""
        for rows in slabs_of(self.outputs, self.inputs):
            yield self.rows(rows.start, rows.stop - rows.start)

    @abstractmethod
    def _levels(self, rows: slice) -> torch.Tensor:
        """What the scales multiply: float32 [rows, inputs]."""

    def _codes(self, rows: slice) -> torch.Tensor:
        if self.bits == 8:
            return self.codes[rows]
        return split_nibbles(self.codes[rows])[:, : self.inputs]

    def _by_column(self, by_group: torch.Tensor) -> torch.Tensor:
        repeated = by_group[:, :, None].expand(-1, -1, self.group_size)
        return repeated.flatten(1)[:, : self.inputs]

    def _tensors(self) -> dict[str, torch.Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


@dataclass(frozen=True, eq=False, kw_only=True)
class CodebookWeights(NarrowWeights):
    """bitsandbytes' blocks run on from one row into the next. Here no group does: `group_size` is
    the greatest common divisor of the block and the row, and a block's scale is repeated.
    """

    bits: int = 4
    values: torch.Tensor  # float32 [16], from -1 to 1, in any order

    def _levels(self, rows: slice) -> torch.Tensor:
        codes = self._codes(rows)
        return self.values.index_select(0, codes.flatten().int()).view(codes.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class AffineWeights(NarrowWeights):
    """Codes are unsigned. A symmetric format has every zero point at 8, or at 128 in 8 bits."""

    zeros: torch.Tensor  # uint8 [outputs, groups], each a possible code
    # With act-order, int64 [inputs]: stored column j is for the model's input order[j]. Groups are
    # runs of stored columns, so a kernel multiplies x[:, order] by the columns as they are stored.
    order: torch.Tensor | None = None

    def rows(self, first: int, count: int) -> torch.Tensor:
        stored = super().rows(first, count)
        if self.order is None:
            return stored
        return torch.empty_like(stored).index_copy_(1, self.order, stored)

    def _levels(self, rows: slice) -> torch.Tensor:
        return self._codes(rows).float() - self._by_column(self.zeros[rows].float())


@dataclass(frozen=True, eq=False, kw_only=True)
class Float8Weights(NarrowWeights):
    """A code is the bits of a `torch.float8_e4m3fn`: at most 448 in size, and never its NaN.

    A scale that several rows share in the file is repeated for each of them.
    """

    bits: int = 8

    def _levels(self, rows: slice) -> torch.Tensor:
        return self.codes[rows].view(torch.float8_e4m3fn).float()


# One module's matrix. A plain tensor is a module that was left whole, in any floating type.
Weights: TypeAlias = torch.Tensor | NarrowWeights


def slabs_of(outputs: int, inputs: int) -> Iterator[slice]:
    """Runs of a matrix's rows, each small enough to hold in float32."""
    step = max(1, _SLAB_WEIGHTS // inputs)
    for first in range(0, outputs, step):
        yield slice(first, min(first + step, outputs))


def split_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """uint8 [..., n] to [..., 2n], with each byte's low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """The reverse of `split_nibbles`. An odd row is padded with a zero."""
    if codes.shape[-1] % 2:
        codes = functional.pad(codes, (0, 1))
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
