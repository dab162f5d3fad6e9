"""The operations of a forward pass on the GPU.

What is rare has no kernel, and runs in plain torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from lorakit.backends.cuda import lora_kernels, narrow_kernels, row_kernels
from lorakit.backends.cuda.experts import CudaExperts
from lorakit.backends.cuda.inputs import StepInputs
from lorakit.backends.cuda.lora_kernels import LoraTables
from lorakit.backends.cuda.self_attention import StepAttention
from lorakit.backends.cuda.tiles import tiling_of
from lorakit.backends.indexing import row_terms
from lorakit.backends.protocol import AttentionStyle, Floats
from lorakit.backends.recurrence import Recurrence, Scan
from lorakit.backends.torch.attention import cross_attention
from lorakit.backends.torch.batched import BatchedPass
from lorakit.backends.torch.matrices import AnyMatrix, NarrowMatrix, TorchMatrix
from lorakit.backends.torch.operations import (
    TorchActivation,
    TorchNorm,
    TorchRows,
    adapted_norm,
    columns_of,
    gate,
    head_columns,
    scale_rows,
)
from lorakit.backends.torch.recurrence import RecurrentOperation
from lorakit.backends.torch.updates import adapt_linear, embed
from lorakit.backends.transfer import send
from lorakit.base.batch import Terms


@dataclass(frozen=True)
class CudaRows:
    values: torch.Tensor  # float32 in the residual stream, and otherwise of the weights' type
    terms: Sequence[Terms]  # for each row
    tables: LoraTables | None  # the same, as the LoRA kernels read them

    def with_values(self, values: torch.Tensor) -> "CudaRows":
        return replace(self, values=values)

    def for_torch(self) -> TorchRows:
        """A copy, for a pass in plain torch."""
        return TorchRows(self.values.to(torch.float32, copy=True), self.terms)


class CudaPass:
    """What a graph captures reads the step's tensors and never its batch, since a replay runs no Python."""

    def __init__(self, inputs: StepInputs) -> None:
        self.sites: set[int] = set()  # of the projections and norms that have run
        self.sites_without_kernels: set[int] = set()  # where any update is applied by torch
        self._inputs = inputs
        self._cache = inputs.buffers.cache
        self._dtype = self._cache.dtype
        self._torch_sites = {site for adapter in inputs.tiling.adapters for site in adapter.torch_sites}
        self._attention = StepAttention(inputs)
        self._tables_by_row: dict[LoraTables, LoraTables] = {}

    def embed(self, table: TorchMatrix, token_ids: Sequence[int], site: int) -> CudaRows:
        inputs = self._inputs
        assert token_ids is inputs.batch.token_ids
        self.sites_without_kernels.add(site)
        terms = row_terms(inputs.batch.spans)
        return CudaRows(embed(table.weight, inputs.token_ids, terms, site), terms, inputs.tables)

    def overwrite(self, rows: CudaRows, first_row: int, values: torch.Tensor) -> None:
        rows.values[first_row : first_row + len(values)] = values

    def linear(self, rows: CudaRows, matrix: AnyMatrix, site: int) -> CudaRows:
        self.sites.add(site)
        values = rows.values.to(self._dtype)
        if isinstance(matrix, NarrowMatrix):
            outputs = narrow_kernels.multiply(values, matrix)
        else:
            outputs = matrix.multiply(values)
        if site in self._torch_sites:
            outputs = adapt_linear(values, outputs, rows.terms, site).to(self._dtype)
        elif rows.tables and len(values) and self._may_adapt([site]):
            lora_kernels.add_lora(values, outputs, rows.tables, site)
        return rows.with_values(outputs)

    def add_norm(
        self,
        hidden: CudaRows,
        update: CudaRows | None,
        scale: float,
        norm: TorchNorm,
        site: int,
    ) -> CudaRows:
        self.sites.add(site)
        added = update.values if update else None
        if site in self._torch_sites:
            if added is not None:
                hidden.values.add_(added, alpha=scale)
            normalized = hidden.values.clone()
            adapted_norm(normalized, norm, hidden.terms, site)
        else:
            normalized = torch.empty_like(hidden.values, dtype=self._dtype)
            row_kernels.add_norm(hidden.values, added, scale, norm.weight, norm.epsilon, normalized)
        return hidden.with_values(normalized)

    def normalize(self, rows: CudaRows, norm: TorchNorm, site: int, first_head: int, heads: int) -> None:
        self.sites.add(site)
        columns = head_columns(rows.values, norm, first_head, heads)
        if site in self._torch_sites:
            adapted_norm(columns, norm, rows.terms, site)
        else:
            row_kernels.add_norm(columns, None, 1.0, norm.weight, norm.epsilon, columns)

    def rescale(self, rows: CudaRows, scale: float, cap: float) -> None:
        if cap:  # in float32, so that it rounds once
            scaled = rows.values.float() * (scale / cap)
            rows.values.copy_(scaled.tanh_().mul_(cap))
        elif scale != 1:
            rows.values.mul_(scale)

    def scale_rows(self, rows: CudaRows, factors: Sequence[float]) -> None:
        scale_rows(rows.values, factors)

    def attention(
        self,
        rows: CudaRows,
        layer: int,
        style: AttentionStyle,
        sinks: torch.Tensor | None = None,
    ) -> CudaRows:
        return rows.with_values(self._attention.run(rows.values, layer, style, sinks, has_keys=True))

    def shared_attention(
        self,
        queries: CudaRows,
        indices: Sequence[int],
        layer: int,
        style: AttentionStyle,
    ) -> CudaRows:
        """The step has one plan, for all of its rows. So the others attend too, with queries of zero."""
        values = queries.values
        rows = len(self._inputs.batch.token_ids)
        if tuple(indices) == tuple(range(rows)):  # as in every graph
            return queries.with_values(self._attention.run(values, layer, style, None, has_keys=False))
        wanted = send(indices, values.device, np.int64)
        padded = values.new_zeros(rows, values.shape[1])
        padded[wanted] = values
        return queries.with_values(self._attention.run(padded, layer, style, None, has_keys=False)[wanted])

    def cross_attention(self, rows: CudaRows, layer: int, scale: float) -> CudaRows:
        return rows.with_values(cross_attention(rows.values, self._inputs.batch.spans, layer, scale))

    def gated_activation(self, rows: CudaRows, activation: TorchActivation) -> CudaRows:
        return rows.with_values(row_kernels.gated_activation(rows.values, activation is functional.silu))

    def experts(
        self,
        rows: CudaRows,
        logits: CudaRows,
        experts: CudaExperts,
        first_site: int,
        shared: CudaRows | None,
        shared_gate: CudaRows | None,
    ) -> CudaRows:
        sites = experts.sites(first_site)
        self.sites.update(sites)
        inputs = rows.values.to(self._dtype)
        if not len(inputs):
            return rows.with_values(inputs)
        if not self._torch_sites.isdisjoint(sites):
            optional = [each.for_torch() if each else None for each in (shared, shared_gate)]
            plain = BatchedPass(self._inputs.batch, self._cache.for_torch())
            mixed = plain.experts(rows.for_torch(), logits.for_torch(), experts, first_site, *optional)
            return rows.with_values(mixed.values.to(self._dtype))
        tables = None
        if rows.tables and self._may_adapt(sites):
            if rows.tables not in self._tables_by_row:
                self._tables_by_row[rows.tables] = lora_kernels.by_row(rows.tables, len(inputs))
            tables = self._tables_by_row[rows.tables]
        others = [each.values if each else None for each in (shared, shared_gate)]
        return rows.with_values(experts.mix(inputs, logits.values, tables, first_site, *others))

    def recur(self, rows: CudaRows, layer: int, recurrence: Recurrence) -> CudaRows:
        scanner = self._inputs.scanner
        assert scanner is not None
        assert self._cache.state is not None
        self.sites_without_kernels.add(recurrence.convolution.site)
        if isinstance(recurrence, Scan):
            self.sites_without_kernels.add(recurrence.norm.site)
        operation = RecurrentOperation(scanner, self._cache.state[layer], rows.terms)
        return rows.with_values(operation.run(rows.values.float(), recurrence).to(self._dtype))

    def add(self, rows: CudaRows, other: CudaRows, scale: float) -> None:
        rows.values.add_(other.values, alpha=scale)

    def gate(self, rows: CudaRows, gates: CudaRows, activation: TorchActivation) -> None:
        gate(rows.values, gates.values, activation)

    def columns(self, rows: CudaRows, ranges: Sequence[tuple[int, int]]) -> CudaRows:
        return rows.with_values(columns_of(rows.values, ranges))

    def select(self, rows: CudaRows, indices: Sequence[int]) -> CudaRows:
        if tuple(indices) == tuple(range(len(rows.values))):  # as in every graph
            return rows.with_values(rows.values.clone())
        values = rows.values[send(indices, rows.values.device, np.int64)]
        terms = [rows.terms[index] for index in indices]
        tiling = tiling_of(terms)
        tables = self._inputs.buffers.load_tiling(tiling) if tiling.tiles else None
        return CudaRows(values, terms, tables)

    def read(self, rows: CudaRows) -> Floats:
        return rows.values.float().cpu().numpy()

    def _may_adapt(self, sites: Sequence[int]) -> bool:
        if self._inputs.buffers.bucket is not None:
            return True  # a graph will run for adapters that nobody has loaded yet
        return any(not adapter.updates.keys().isdisjoint(sites) for adapter in self._inputs.tiling.adapters)
