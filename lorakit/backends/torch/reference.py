"""The backend in plain torch. It runs on any device, and is the oracle for the compiled kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lorakit.backends.protocol import ActivationName, AttentionStyle, CacheShape, Floats, Update
from lorakit.backends.torch.updates import ReferenceAdapter, adapt_linear, embed, updates_at
from lorakit.backends.transfer import send
from lorakit.base.batch import BLOCK_TOKENS, Batch, BatchSpan, Terms

ReferenceNorm = tuple[torch.Tensor, float]


@dataclass(frozen=True)
class ReferenceMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class ReferenceRows:
    values: torch.Tensor  # float32: only products and the cache use the narrow type
    terms: Sequence[Terms]  # for each row

    def holding(self, values: torch.Tensor) -> "ReferenceRows":
        return ReferenceRows(values.float(), self.terms)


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
    def __init__(self, batch: Batch, slots: torch.Tensor) -> None:
        """Touches no device: a pass that inherits from this one pays only for the indices that it uses."""
        self._spans = batch.spans
        self._cache = slots
        self._device = slots.device
        self.terms = row_terms(batch.spans)

    @cached_property
    def positions(self) -> torch.Tensor:
        return send([span.first_position + row for span in self._spans for row in range(span.rows)], self._device)

    @cached_property
    def _slots(self) -> list[torch.Tensor]:
        return [send(slots_of(span), self._device) for span in self._spans]

    @cached_property
    def _rope_inputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        long_rope = [span.long_rope for span in self._spans for _ in range(span.rows)]
        return send(rotary_positions(self._spans), self._device), send(long_rope, self._device)

    def embed(self, table: ReferenceMatrix, token_ids: Sequence[int], site: int) -> ReferenceRows:
        ids = send(token_ids, self._device)
        return ReferenceRows(embed(table.weight, ids, self.terms, site), self.terms)

    def overwrite(self, rows: ReferenceRows, first_row: int, values: torch.Tensor) -> None:
        rows.values[first_row : first_row + len(values)] = values

    def linear(self, rows: ReferenceRows, matrix: ReferenceMatrix, site: int) -> ReferenceRows:
        inputs = rows.values.to(matrix.weight.dtype)
        outputs = functional.linear(inputs, matrix.weight, matrix.bias)
        return rows.holding(adapt_linear(inputs, outputs, rows.terms, site))

    def add_norm(
        self, hidden: ReferenceRows, update: ReferenceRows | None, scale: float, norm: ReferenceNorm, site: int
    ) -> ReferenceRows:
        if update is not None:
            hidden.values.add_(update.values, alpha=scale)
        normalized = hidden.holding(hidden.values.clone())
        self.normalize(normalized, norm, site, 0, 1)
        return normalized

    def normalize(self, rows: ReferenceRows, norm: ReferenceNorm, site: int, first_head: int, heads: int) -> None:
        weight, epsilon = norm
        weights = weight.repeat(len(rows.values), 1)
        for group, update, _ in updates_at(rows.terms, site):
            weights[group] = weight if update.norm is None else update.norm
        size = len(weight)
        values = rows.values[:, first_head * size : (first_head + heads) * size].unflatten(1, (heads, size))
        values.copy_(functional.rms_norm(values, (size,), eps=epsilon) * weights[:, None])

    def rescale(self, rows: ReferenceRows, scale: float, cap: float) -> None:
        rows.values.mul_(scale)
        if cap:
            rows.values.div_(cap).tanh_().mul_(cap)

    def scale_rows(self, rows: ReferenceRows, factors: Sequence[float]) -> None:
        column = send(factors, self._device, np.float32)[:, None]
        rows.values.masked_fill_(column == 0, 0).mul_(column)

    def attention(self, rows: ReferenceRows, layer: int, style: AttentionStyle) -> ReferenceRows:
        kv_heads, head_size = self._cache.shape[-2:]
        heads = rows.values.unflatten(1, (-1, head_size))
        rotated = self._rotate(heads[:, :-kv_heads], style)
        queries, keys, values = rotated[:, :-kv_heads], rotated[:, -kv_heads:], heads[:, -kv_heads:]
        return rows.holding(self.attend(queries, keys, values, layer, style).flatten(1))

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, layer: int, style: AttentionStyle
    ) -> torch.Tensor:
        """Attention after RoPE. Each tensor is [rows, heads, head size]."""
        cached_keys, cached_values = self._cache[layer]
        queries, keys, values = (tensor.to(self._cache.dtype) for tensor in (queries, keys, values))
        outputs, stop = [], 0
        for span, slots in zip(self._spans, self._slots, strict=True):
            start, stop = stop, stop + span.rows
            cached_keys[slots[span.first_position :]] = keys[start:stop]
            cached_values[slots[span.first_position :]] = values[start:stop]
            # Not `is_causal`: that aligns the mask to the first key, which is wrong for a span with a past.
            distances = self.positions[start:stop, None] - torch.arange(len(slots), device=self._device)
            visible = (distances >= 0) & (distances < (style.window or len(slots)))
            tensors = queries[start:stop], cached_keys[slots], cached_values[slots]
            mixed = mix(*(each.transpose(0, 1)[None] for each in tensors), visible=visible, style=style)
            outputs.append(mixed[0].transpose(0, 1))
        return torch.cat(outputs)

    def cross_attention(self, rows: ReferenceRows, layer: int, scale: float) -> ReferenceRows:
        outputs, stop = torch.zeros_like(rows.values), 0
        for span in self._spans:
            start, stop = stop, stop + span.rows
            if view := span.image:
                keys, values = view.memory[layer][:, None, :, view.first : view.stop]
                queries = rows.values[None, start:stop].unflatten(2, (-1, keys.shape[-1])).transpose(1, 2)
                mixed = functional.scaled_dot_product_attention(
                    queries.to(keys.dtype), keys, values, scale=scale, enable_gqa=True
                )
                outputs[start:stop] = mixed[0].transpose(0, 1).flatten(1)
        return rows.holding(outputs)

    def gated_activation(
        self, rows: ReferenceRows, activation: Callable[[torch.Tensor], torch.Tensor]
    ) -> ReferenceRows:
        gate, up = rows.values.chunk(2, dim=1)
        return rows.holding(activation(gate) * up)

    def select(self, rows: ReferenceRows, indices: Sequence[int]) -> ReferenceRows:
        return ReferenceRows(
            rows.values[send(indices, self._device, np.int64)], [rows.terms[index] for index in indices]
        )

    def read(self, rows: ReferenceRows) -> Floats:
        return rows.values.float().cpu().numpy()

    def _rotate(self, heads: torch.Tensor, style: AttentionStyle) -> torch.Tensor:
        cosines, sines = (each[:, None] for each in rope_turns(style, *self._rope_inputs))
        pairs = len(style.frequencies)
        first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=2)


def row_terms(spans: Sequence[BatchSpan]) -> list[Terms]:
    return [span.terms for span in spans for _ in range(span.rows)]


def slots_of(span: BatchSpan) -> NDArray[np.int64]:
    """Where the cache has each token of the span's past, and then each of its rows."""
    starts = np.array(span.blocks)[:, None] * BLOCK_TOKENS
    return np.ravel(starts + np.arange(BLOCK_TOKENS))[: span.first_position + span.rows]


def rotary_positions(spans: Sequence[BatchSpan]) -> NDArray[np.int64]:
    """[rows, 3]"""
    positions: list[int] = []
    for span in spans:
        positions += span.rotary or [span.first_position + index // 3 for index in range(3 * span.rows)]
    return np.array(positions).reshape(-1, 3)


def rope_turns(
    style: AttentionStyle, rotary: torch.Tensor, long_rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The cosines and the sines, [rows, pairs]. By slices, since a graph cannot capture an index from the host."""
    runs = style.sections or (len(style.frequencies),)
    positions = torch.cat([rotary[:, index % 3, None].expand(-1, length) for index, length in enumerate(runs)], dim=1)
    angles = positions.float() * torch.where(long_rope[:, None], style.long_frequencies, style.frequencies)
    return (angles.cos() * style.amplitude).contiguous(), (angles.sin() * style.amplitude).contiguous()


def mix(*tensors: torch.Tensor, visible: torch.Tensor, style: AttentionStyle) -> torch.Tensor:
    """Queries, keys and values, each [spans, heads, tokens, head size]."""
    queries, keys, values = tensors
    group = queries.shape[1] // keys.shape[1]
    if not style.cap:
        return functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=style.scale, enable_gqa=group > 1
        )
    keys, values = (tensor.repeat_interleave(group, dim=1) for tensor in (keys, values))
    scores = (queries.float() @ keys.mT.float() * style.scale / style.cap).tanh() * style.cap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(values.dtype) @ values


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> ReferenceMatrix:
        weight = self._place(parts[0] if len(parts) == 1 else torch.cat(list(parts)))
        return ReferenceMatrix(weight, None if bias is None else self._place(bias))

    def unpack_matrix(self, matrix: ReferenceMatrix, first: int, count: int) -> torch.Tensor:
        return matrix.weight[first : first + count].to("cpu", torch.float32, copy=True)

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> ReferenceNorm:
        return weight.to(self.device, torch.float32), epsilon

    def pack_attention(self, style: AttentionStyle) -> AttentionStyle:
        short, long = style.frequencies.to(self.device), style.long_frequencies.to(self.device)
        return replace(style, frequencies=short, long_frequencies=long)

    def pack_activation(self, name: ActivationName) -> Callable[[torch.Tensor], torch.Tensor]:
        return functional.silu if name == "silu" else partial(functional.gelu, approximate="tanh")

    def pack_adapter(self, updates: Mapping[int, Update]) -> ReferenceAdapter:
        return ReferenceAdapter(updates, self.device, self.dtype)

    def allocate_cache(self, shape: CacheShape, blocks: int) -> ReferenceCache:
        return ReferenceCache(shape, blocks, self.dtype, self.device)

    def begin(self, batch: Batch, cache: ReferenceCache) -> ReferencePass:
        return ReferencePass(batch, cache.slots)

    def project(self, inputs: torch.Tensor, matrix: ReferenceMatrix, terms: Terms, site: int) -> torch.Tensor:
        inputs = inputs.to(self.dtype)
        return adapt_linear(inputs, functional.linear(inputs, matrix.weight, matrix.bias), [terms] * len(inputs), site)

    def vectors_at(self, adapter: ReferenceAdapter, site: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        update = adapter.updates.get(site) or Update()
        return update.norm, update.gain_and_shift[1] if update.gain_and_shift else None

    def pack_image_memory(self, shape: CacheShape, tokens: int, layers: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """For each layer, [keys and values, heads, tokens, head size]."""
        by_head = (layer.view(tokens, 2, shape.heads, shape.head_size).permute(1, 2, 0, 3) for layer in layers)
        return [self._place(layer).contiguous() for layer in by_head]

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)
