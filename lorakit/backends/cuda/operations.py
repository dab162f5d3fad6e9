"""The operations of a forward pass on the card. What is rare is left to the reference pass's torch operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from lorakit.backends.cuda import lora_kernels, row_kernels
from lorakit.backends.cuda.lora_kernels import LoraTables
from lorakit.backends.cuda.stage import Step
from lorakit.backends.cuda.tiles import tiling_of
from lorakit.backends.protocol import AttentionStyle
from lorakit.backends.torch.reference import ReferenceMatrix, ReferenceNorm, ReferencePass, ReferenceRows, rope_turns
from lorakit.backends.torch.updates import embed


@dataclass(frozen=True)
class CudaRows(ReferenceRows):
    """The residual stream is float32, and all other values have the weights' type."""

    tables: LoraTables | None

    def holding(self, values: torch.Tensor) -> "CudaRows":
        return replace(self, values=values)


class CudaPass(ReferencePass):
    """What a graph captures reads the step's tensors and never its batch, since a replay runs no Python."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.batch, step.stage.cache.slots)
        self.embedding_site = -1
        self.sites: set[int] = set()  # of the projections and norms that have run
        self._step = step
        self._pages = step.stage.cache.pages
        self._torch_sites = {site for adapter in step.tiling.adapters for site in adapter.torch_sites}
        self._turns: dict[AttentionStyle, tuple[torch.Tensor, torch.Tensor]] = {}

    def embed(self, table: ReferenceMatrix, token_ids: Sequence[int], site: int) -> CudaRows:
        assert token_ids is self._step.batch.token_ids
        self.embedding_site = site
        return CudaRows(embed(table.weight, self._step.token_ids, self.terms, site), self.terms, self._step.tables)

    def linear(self, rows: ReferenceRows, matrix: ReferenceMatrix, site: int) -> ReferenceRows:
        assert isinstance(rows, CudaRows)
        if self._needs_torch(site):
            return rows.holding(super().linear(rows, matrix, site).values.to(self._pages.dtype))
        inputs = rows.values.to(self._pages.dtype)
        outputs = functional.linear(inputs, matrix.weight, matrix.bias)
        if rows.tables and len(inputs) and self._may_adapt(site):
            lora_kernels.add_lora(inputs, outputs, rows.tables, site)
        return rows.holding(outputs)

    def add_norm(
        self, hidden: ReferenceRows, update: ReferenceRows | None, scale: float, norm: ReferenceNorm, site: int
    ) -> ReferenceRows:
        if self._needs_torch(site):
            return super().add_norm(hidden, update, scale, norm, site)
        out = torch.empty_like(hidden.values, dtype=self._pages.dtype)
        row_kernels.add_norm(hidden.values, update.values if update else None, scale, *norm, out)
        return hidden.holding(out)

    def normalize(self, rows: ReferenceRows, norm: ReferenceNorm, site: int, first_head: int, heads: int) -> None:
        if self._needs_torch(site):
            return super().normalize(rows, norm, site, first_head, heads)
        size = len(norm[0])
        values = rows.values[:, first_head * size : (first_head + heads) * size]
        return row_kernels.add_norm(values, None, 1.0, *norm, values)

    def rescale(self, rows: ReferenceRows, scale: float, cap: float) -> None:
        if cap:  # in float32, so that it rounds once
            rows.values.copy_((rows.values.float() * (scale / cap)).tanh_().mul_(cap))
        elif scale != 1:
            rows.values.mul_(scale)

    def attention(self, rows: ReferenceRows, layer: int, style: AttentionStyle) -> ReferenceRows:
        step, head_size = self._step, self._step.stage.cache.shape.head_size
        if style not in self._turns:
            self._turns[style] = rope_turns(style, step.rotary.T, step.long_rope)
        heads = rows.values.unflatten(1, (-1, head_size))
        queries = row_kernels.rotate_and_store(heads, *self._turns[style], step.slots, self._pages[layer])
        with step.stage.cache.card.current():
            mixed = step.stage.attention.run(queries, layer, style, step.is_shared)
        return rows.holding(mixed[..., :head_size].flatten(1).contiguous())

    def gated_activation(
        self, rows: ReferenceRows, activation: Callable[[torch.Tensor], torch.Tensor]
    ) -> ReferenceRows:
        return rows.holding(row_kernels.gated_activation(rows.values, activation is functional.silu))

    def select(self, rows: ReferenceRows, indices: Sequence[int]) -> ReferenceRows:
        if tuple(indices) == tuple(range(len(rows.values))):  # as in every graph
            return rows
        selected = super().select(rows, indices)
        tiling = tiling_of(selected.terms)
        return CudaRows(selected.values, selected.terms, self._step.stage.load_tiling(tiling) if tiling.tiles else None)

    def _needs_torch(self, site: int) -> bool:
        self.sites.add(site)
        return site in self._torch_sites

    def _may_adapt(self, site: int) -> bool:
        """A graph will run for adapters that nobody has loaded yet."""
        step = self._step
        return step.stage.bucket is not None or any(site in adapter.updates for adapter in step.tiling.adapters)
