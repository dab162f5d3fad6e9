"""A projection's weights in torch tensors: whole, or as narrow as their checkpoint has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.nn import functional

from lorakit.backends.narrow import NarrowWeights, Weights


@dataclass(frozen=True)
class TorchMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def rows(self, first: int, count: int) -> torch.Tensor:
        return self.weight[first : first + count]


@dataclass(frozen=True)
class NarrowMatrix:
    """Parts stacked along their outputs. Only a slab of one is ever wide."""

    parts: tuple[Weights, ...]  # on the device. A whole part has `dtype`
    bias: torch.Tensor | None
    dtype: torch.dtype  # of the inputs and the outputs

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        products = []
        first = 0
        for slab in self._slabs():
            bias = None if self.bias is None else self.bias[first : first + len(slab)]
            products.append(functional.linear(inputs, slab.to(self.dtype), bias))
            first += len(slab)
        return torch.cat(products, dim=-1)

    def rows(self, first: int, count: int) -> torch.Tensor:
        pieces = []
        for part in self.parts:
            start = max(first, 0)
            stop = max(first + count, 0)
            if isinstance(part, NarrowWeights):
                pieces.append(part.rows(start, stop - start))
            else:
                pieces.append(part[start:stop].float())
            first -= part.shape[0]
        return torch.cat(pieces)

    def _slabs(self) -> Iterator[torch.Tensor]:
        for part in self.parts:
            if isinstance(part, NarrowWeights):
                yield from part.slabs()
            else:
                yield part


AnyMatrix: TypeAlias = TorchMatrix | NarrowMatrix
