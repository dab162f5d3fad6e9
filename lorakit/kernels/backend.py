"""What a decoder needs of a backend. Each backend keeps weights and activations in a form of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from lorakit.batch import Batch

Matrix: TypeAlias = Any
Norm: TypeAlias = Any
Rope: TypeAlias = Any
Rows: TypeAlias = Any  # an activation, [rows, width]
Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True)
class LoraPair:
    """Adds scale * x @ down.T @ up.T to a projection's outputs, from `first_output` on."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]
    first_output: int
    scale: float


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int

    def token_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.heads * self.head_size * dtype.itemsize


class PackedAdapter(Protocol):
    @property
    def nbytes(self) -> int: ...


class Cache(Protocol):
    def discard(self) -> None:
        """Give the memory back where that is possible. No block may be in use."""


class Pass(Protocol):
    """The operations of one forward pass over one batch. A backend may put the work off until `read`."""

    def embed(self, table: Matrix, token_ids: Sequence[int]) -> Rows: ...

    def linear(self, rows: Rows, matrix: Matrix, site: int) -> Rows:
        """The projection, plus whatever each row's adapter holds for `site`."""

    def add_norm(self, hidden: Rows, update: Rows | None, norm: Norm) -> Rows:
        """Add `update` to `hidden` in place, and give the RMS norm of the sum."""

    def attention(self, rows: Rows, layer: int, rope: Rope, scale: float) -> Rows:
        """[rows, (heads + 2 * kv heads) * head size] to [rows, heads * head size]. Writes to the cache."""

    def gated_activation(self, rows: Rows) -> Rows:
        """SiLU of the first half of each row, times the second half."""

    def select(self, rows: Rows, indices: Sequence[int]) -> Rows: ...

    def read(self, rows: Rows) -> Floats: ...


class Backend(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype

    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        """Stack [outputs, inputs] parts along their outputs."""

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> Norm: ...

    def pack_rope(self, frequencies: torch.Tensor, amplitude: float) -> Rope: ...

    def pack_adapter(self, sites: Mapping[int, Sequence[LoraPair]]) -> PackedAdapter:
        """The pairs of a site are in the order of their outputs."""

    def allocate_cache(self, shape: CacheShape, blocks: int) -> Cache: ...

    def begin(self, batch: Batch, cache: Any) -> Pass: ...
