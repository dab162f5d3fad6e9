"""The operations of a forward pass in plain torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from lorakit.backends.indexing import rotary_positions, row_long_rope, row_lookahead, row_positions, row_terms
from lorakit.backends.protocol import AttentionStyle, Floats
from lorakit.backends.recurrence import Recurrence
from lorakit.backends.torch.attention import cross_attention, query_factors, rope_turns, rotate
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.experts import TorchExperts, add_shared, route
from lorakit.backends.torch.matrices import AnyMatrix, TorchMatrix
from lorakit.backends.torch.recurrence import RecurrentOperation, Scanner
from lorakit.backends.torch.updates import adapt_linear, embed, norm_weights
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch, Terms

TorchActivation: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


class TorchNorm(NamedTuple):
    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True)
class TorchRows:
    values: torch.Tensor  # float32: only products and the cache use the weights' type
    terms: Sequence[Terms]  # for each row

    def with_values(self, values: torch.Tensor) -> "TorchRows":
        return TorchRows(values.float(), self.terms)


def adapted_linear(
    inputs: torch.Tensor,
    matrix: AnyMatrix,
    terms: Sequence[Terms],
    site: int,
) -> torch.Tensor:
    """A projection with each row's updates, one run of rows at a time. Gives float32."""
    inputs = inputs.to(matrix.dtype)
    outputs = matrix.multiply(inputs)
    return adapt_linear(inputs, outputs, terms, site)


def adapted_norm(columns: torch.Tensor, norm: TorchNorm, terms: Sequence[Terms], site: int) -> None:
    """RMS norm in place, on each run of the norm's width."""
    size = len(norm.weight)
    weights = norm_weights(norm.weight, terms, site)
    heads = columns.unflatten(1, (columns.shape[1] // size, size))
    heads.copy_(functional.rms_norm(heads, (size,), eps=norm.epsilon) * weights[:, None])


def head_columns(values: torch.Tensor, norm: TorchNorm, first_head: int, heads: int) -> torch.Tensor:
    size = len(norm.weight)
    return values[:, first_head * size : (first_head + heads) * size]


def scale_rows(values: torch.Tensor, factors: Sequence[float]) -> None:
    column = send(factors, values.device, np.float32)[:, None]
    values.masked_fill_(column == 0, 0)  # or a NaN would survive
    values.mul_(column)


def gate(values: torch.Tensor, gates: torch.Tensor, activation: TorchActivation) -> None:
    count = gates.shape[1]
    values.unflatten(1, (count, values.shape[1] // count)).mul_(activation(gates)[..., None])


def columns_of(values: torch.Tensor, ranges: Sequence[tuple[int, int]]) -> torch.Tensor:
    return torch.cat([values.narrow(1, first, count) for first, count in ranges], dim=1)


class TorchPass(ABC):
    """The operations that treat all rows alike.

    A subclass says how adapters and spans are gone through.
    """

    def __init__(self, batch: Batch, cache: TorchCache) -> None:
        self._spans = batch.spans
        self._cache = cache
        self._device = cache.device
        self.terms = row_terms(batch.spans)

    def for_part(self, part: Batch) -> Self:
        """A pass over some of the spans, on the same cache."""
        return type(self)(part, self._cache)

    @abstractmethod
    def linear(self, rows: TorchRows, matrix: AnyMatrix, site: int) -> TorchRows: ...

    @abstractmethod
    def _store(self, keys: torch.Tensor, values: torch.Tensor, layer: int, window: int) -> None: ...

    @abstractmethod
    def _mix(
        self, queries: torch.Tensor, layer: int, style: AttentionStyle, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        """Each row's attention to what is stored."""

    @abstractmethod
    def make_scanner(self) -> Scanner: ...

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        layer: int,
        style: AttentionStyle,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attention after RoPE, with the write to the cache.

        Each tensor is [rows, heads, head size], but `sinks` is [heads].
        """
        self._store(keys, values, layer, style.window)
        return self._mix(queries, layer, style, sinks)

    @cached_property
    def _lookahead(self) -> torch.Tensor:
        return send(row_lookahead(self._spans), self._device)

    @cached_property
    def _scanner(self) -> Scanner:
        return self.make_scanner()

    @cached_property
    def positions(self) -> torch.Tensor:
        return send(row_positions(self._spans), self._device)

    @cached_property
    def _rotary(self) -> torch.Tensor:
        return send(rotary_positions(self._spans), self._device)

    @cached_property
    def _long_rope(self) -> torch.Tensor:
        return send(row_long_rope(self._spans), self._device)

    def embed(self, table: TorchMatrix, token_ids: Sequence[int], site: int) -> TorchRows:
        ids = send(token_ids, self._device)
        return TorchRows(embed(table.weight, ids, self.terms, site), self.terms)

    def overwrite(self, rows: TorchRows, first_row: int, values: torch.Tensor) -> None:
        rows.values[first_row : first_row + len(values)] = values

    def add_norm(
        self,
        hidden: TorchRows,
        update: TorchRows | None,
        scale: float,
        norm: TorchNorm,
        site: int,
    ) -> TorchRows:
        if update is not None:
            hidden.values.add_(update.values, alpha=scale)
        normalized = hidden.values.clone()
        adapted_norm(normalized, norm, hidden.terms, site)
        return hidden.with_values(normalized)

    def normalize(self, rows: TorchRows, norm: TorchNorm, site: int, first_head: int, heads: int) -> None:
        adapted_norm(head_columns(rows.values, norm, first_head, heads), norm, rows.terms, site)

    def rescale(self, rows: TorchRows, scale: float, cap: float) -> None:
        rows.values.mul_(scale)
        if cap:
            rows.values.div_(cap).tanh_().mul_(cap)

    def scale_rows(self, rows: TorchRows, factors: Sequence[float]) -> None:
        scale_rows(rows.values, factors)

    def attention(
        self, rows: TorchRows, layer: int, style: AttentionStyle, sinks: torch.Tensor | None = None
    ) -> TorchRows:
        kv_heads, head_size = self._cache.slots(style.window).shape[-2:]
        heads = rows.values.unflatten(1, (-1, head_size))
        rotated = self._rotated(heads[:, :-kv_heads], style)
        queries = self._grown(rotated[:, :-kv_heads], style)
        keys = rotated[:, -kv_heads:]
        values = heads[:, -kv_heads:]
        return rows.with_values(self.attend(queries, keys, values, layer, style, sinks).flatten(1))

    def shared_attention(
        self, queries: TorchRows, indices: Sequence[int], layer: int, style: AttentionStyle
    ) -> TorchRows:
        """The other rows attend too, with queries of zero, and are dropped."""
        head_size = self._cache.slots(style.window).shape[-1]
        wanted = send(indices, self._device, np.int64)
        padded = queries.values.new_zeros(len(self.terms), queries.values.shape[1])
        padded[wanted] = queries.values
        heads = self._grown(self._rotated(padded.unflatten(1, (-1, head_size)), style), style)
        return queries.with_values(self._mix(heads, layer, style, None).flatten(1)[wanted])

    def _rotated(self, heads: torch.Tensor, style: AttentionStyle) -> torch.Tensor:
        return rotate(heads, *rope_turns(style, self._rotary, self._long_rope))

    def _grown(self, queries: torch.Tensor, style: AttentionStyle) -> torch.Tensor:
        return queries * query_factors(style, self.positions) if style.query_growth else queries

    def cross_attention(self, rows: TorchRows, layer: int, scale: float) -> TorchRows:
        return rows.with_values(cross_attention(rows.values, self._spans, layer, scale))

    def recur(self, rows: TorchRows, layer: int, recurrence: Recurrence) -> TorchRows:
        assert self._cache.state is not None
        operation = RecurrentOperation(self._scanner, self._cache.state[layer], rows.terms)
        return rows.with_values(operation.run(rows.values, recurrence))

    def gated_activation(self, rows: TorchRows, activation: TorchActivation) -> TorchRows:
        gate, up = rows.values.chunk(2, dim=1)
        return rows.with_values(activation(gate) * up)

    def experts(
        self,
        rows: TorchRows,
        logits: TorchRows,
        experts: TorchExperts,
        first_site: int,
        shared: TorchRows | None,
        shared_gate: TorchRows | None,
    ) -> TorchRows:
        chosen, weights = route(logits.values, experts.style)
        choices = chosen.cpu().numpy()
        mixed = torch.zeros_like(rows.values)
        for expert in np.unique(choices).tolist():
            gate_up, down = experts.matrices[expert]
            site = first_site + 2 * expert
            indices, places = np.nonzero(choices == expert)
            inner = self.linear(self.select(rows, indices.tolist()), gate_up, site)
            outputs = self.linear(inner.with_values(experts.activate(inner.values)), down, site + 1)
            own_rows, own_places = send(np.stack([indices, places]), self._device)
            mixed[own_rows] += weights[own_rows, own_places, None] * outputs.values
        if shared is not None:
            mixed = add_shared(mixed, shared.values, shared_gate.values if shared_gate else None)
        return rows.with_values(mixed)

    def add(self, rows: TorchRows, other: TorchRows, scale: float) -> None:
        rows.values.add_(other.values, alpha=scale)

    def gate(self, rows: TorchRows, gates: TorchRows, activation: TorchActivation) -> None:
        gate(rows.values, gates.values, activation)

    def columns(self, rows: TorchRows, ranges: Sequence[tuple[int, int]]) -> TorchRows:
        return rows.with_values(columns_of(rows.values, ranges))

    def select(self, rows: TorchRows, indices: Sequence[int]) -> TorchRows:
        values = rows.values[send(indices, self._device, np.int64)]
        return TorchRows(values, [rows.terms[index] for index in indices])

    def read(self, rows: TorchRows) -> Floats:
        return rows.values.float().cpu().numpy()
