"""The backend in plain torch. It runs on any device, and is the oracle for the compiled kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch.nn import functional

from lorakit.batch import BLOCK_TOKENS, Batch, BatchSpan
from lorakit.kernels.backend import CacheShape, Floats, LoraPair


@dataclass(frozen=True)
class ReferenceAdapter:
    sites: Mapping[int, Sequence[LoraPair]]

    @property
    def nbytes(self) -> int:
        return sum(pair.down.nbytes + pair.up.nbytes for pairs in self.sites.values() for pair in pairs)


@dataclass(frozen=True)
class ReferenceMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class ReferenceRows:
    values: torch.Tensor  # float32: only products and the cache use the narrow type
    adapters: Sequence[ReferenceAdapter | None]  # one for each row

    def holding(self, values: torch.Tensor) -> "ReferenceRows":
        return ReferenceRows(values.float(), self.adapters)


class ReferenceCache:
    # Made under a caller's inference mode, the tensor could never be written outside it.
    @torch.inference_mode(False)
    def __init__(self, shape: CacheShape, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        size = (shape.layers, 2, blocks * BLOCK_TOKENS, shape.heads, shape.head_size)
        self.slots = torch.empty(size, dtype=dtype, device=device)

    @torch.inference_mode(False)
    def discard(self) -> None:
        # On a CPU a new tensor is not resident until written. A card would have to hold both.
        if self.slots.is_cpu:
            self.slots = torch.empty_like(self.slots)


class ReferencePass:
    def __init__(self, batch: Batch, cache: ReferenceCache) -> None:
        self._spans = batch.spans
        self._cache = cache.slots
        self._device = cache.slots.device
        self._slots = [self._slots_of(span) for span in batch.spans]
        positions = [span.first_position + row for span in batch.spans for row in range(span.rows)]
        self._positions = torch.tensor(positions, device=self._device)

    def embed(self, table: ReferenceMatrix, token_ids: Sequence[int]) -> ReferenceRows:
        adapters = [span.adapter for span in self._spans for _ in range(span.rows)]
        return ReferenceRows(table.weight[list(token_ids)].float(), adapters)

    def linear(self, rows: ReferenceRows, matrix: ReferenceMatrix, site: int) -> ReferenceRows:
        inputs = rows.values.to(matrix.weight.dtype)
        outputs = functional.linear(inputs, matrix.weight, matrix.bias).float()
        stop = 0
        for _, group in groupby(rows.adapters, key=id):
            start, stop = stop, stop + len(list(group))
            adapter = rows.adapters[start]
            for pair in adapter.sites.get(site, ()) if adapter else ():
                update = functional.linear(functional.linear(inputs[start:stop], pair.down), pair.up)
                columns = slice(pair.first_output, pair.first_output + len(pair.up))
                outputs[start:stop, columns] += pair.scale * update.float()
        return rows.holding(outputs)

    def add_norm(
        self, hidden: ReferenceRows, update: ReferenceRows | None, norm: tuple[torch.Tensor, float]
    ) -> ReferenceRows:
        if update is not None:
            hidden.values.add_(update.values)
        weight, epsilon = norm
        return hidden.holding(functional.rms_norm(hidden.values, weight.shape, weight, epsilon))

    def attention(
        self, rows: ReferenceRows, layer: int, rope: tuple[torch.Tensor, float], scale: float
    ) -> ReferenceRows:
        cached_keys, cached_values = self._cache[layer]
        _, kv_heads, head_size = cached_keys.shape
        heads = rows.values.unflatten(1, (-1, head_size))
        rotated = self._rotate(heads[:, :-kv_heads], *rope).to(self._cache.dtype)
        queries, keys, values = rotated[:, :-kv_heads], rotated[:, -kv_heads:], heads[:, -kv_heads:]
        outputs, stop = [], 0
        for span, slots in zip(self._spans, self._slots, strict=True):
            start, stop = stop, stop + span.rows
            cached_keys[slots[span.first_position :]] = keys[start:stop]
            cached_values[slots[span.first_position :]] = values[start:stop].to(self._cache.dtype)
            # Not `is_causal`: that aligns the mask to the first key, which is wrong for a span with a past.
            visible = torch.arange(len(slots), device=self._device) <= self._positions[start:stop, None]
            mixed = functional.scaled_dot_product_attention(
                queries[None, start:stop].transpose(1, 2),
                cached_keys[slots][None].transpose(1, 2),
                cached_values[slots][None].transpose(1, 2),
                attn_mask=visible,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1))
        return rows.holding(torch.cat(outputs))

    def gated_activation(self, rows: ReferenceRows) -> ReferenceRows:
        gate, up = rows.values.chunk(2, dim=1)
        return rows.holding(functional.silu(gate) * up)

    def select(self, rows: ReferenceRows, indices: Sequence[int]) -> ReferenceRows:
        return ReferenceRows(rows.values[list(indices)], [rows.adapters[index] for index in indices])

    def read(self, rows: ReferenceRows) -> Floats:
        return rows.values.cpu().numpy()

    def _slots_of(self, span: BatchSpan) -> torch.Tensor:
        starts = torch.tensor(span.blocks)[:, None] * BLOCK_TOKENS
        slots = (starts + torch.arange(BLOCK_TOKENS)).flatten()
        return slots[: span.first_position + span.rows].to(self._device)

    def _rotate(self, heads: torch.Tensor, frequencies: torch.Tensor, amplitude: float) -> torch.Tensor:
        angles = self._positions[:, None, None].float() * frequencies
        cosines, sines = angles.cos() * amplitude, angles.sin() * amplitude
        first, second = heads.chunk(2, dim=2)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> ReferenceMatrix:
        weight = self._place(parts[0] if len(parts) == 1 else torch.cat(list(parts)))
        return ReferenceMatrix(weight, None if bias is None else self._place(bias))

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, float]:
        return weight.to(self.device, torch.float32), epsilon

    def pack_rope(self, frequencies: torch.Tensor, amplitude: float) -> tuple[torch.Tensor, float]:
        return frequencies.to(self.device, torch.float32), amplitude

    def pack_adapter(self, sites: Mapping[int, Sequence[LoraPair]]) -> ReferenceAdapter:
        def place(pair: LoraPair) -> LoraPair:
            return LoraPair(self._place(pair.down), self._place(pair.up), pair.first_output, pair.scale)

        return ReferenceAdapter({site: [place(pair) for pair in pairs] for site, pairs in sites.items()})

    def allocate_cache(self, shape: CacheShape, blocks: int) -> ReferenceCache:
        return ReferenceCache(shape, blocks, self.dtype, self.device)

    def begin(self, batch: Batch, cache: ReferenceCache) -> ReferencePass:
        return ReferencePass(batch, cache)

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)
