"""The compiled backend: hands torch's tensors to the C++ core in `csrc/`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from lorakit.backends import devices
from lorakit.backends.cpu import _core, narrow_matrices, recurrences
from lorakit.backends.narrow import NarrowWeights, Weights
from lorakit.backends.protocol import (
    ActivationName,
    AttentionStyle,
    CacheLayout,
    CacheShape,
    CacheSizes,
    EncoderActivationName,
    ExpertsStyle,
    Floats,
    Network,
    Update,
)
from lorakit.backends.recurrence import Recurrence
from lorakit.backends.sampling import on_host
from lorakit.backends.sampling.plan import Sampled, SamplingPlan
from lorakit.base.batch import Batch, BatchSpan, Terms, blocks_for

# Address space, not memory: only what weights fill becomes resident.
_ARENA_CHUNK_BYTES = 256 * 2**20
_MOST_ROWS_KEPT = 2048
# Of a token in an int16 cache, for each layer and head.
_SCALE_BYTES = 4


@dataclass(frozen=True)
class CpuCache:
    full: _core.Cache | None
    windowed: _core.Cache | None
    state: _core.State | None

    def discard(self) -> None:
        for memory in (self.full, self.windowed, self.state):
            if memory:
                memory.discard()


class CpuBackend:
    name = "cpu"
    profile = devices.CPU

    def __init__(self, dtype: torch.dtype, level: str, threads: int) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.level = level
        self.threads = threads
        self.default_bits = 12 if dtype == torch.bfloat16 and _core.HAS_FAST_INTEGERS else None
        self._arena = _core.Arena(_ARENA_CHUNK_BYTES)
        self._workspace = _core.Workspace(level, threads)
        self._cache_format = _core.CacheFormat.float32 if dtype == torch.float32 else _core.CacheFormat.int16
        # A tower's tiles all have one size, so this holds one cache.
        self._encoder_caches: dict[tuple[CacheShape, int], _core.Cache] = {}

    def free_memory(self) -> int:
        return devices.free_memory(self.device, self.profile)

    def token_bytes(self, shape: CacheShape) -> int:
        has_scales = self._cache_format == _core.CacheFormat.int16
        return shape.token_bytes(self.dtype) + has_scales * shape.layers * shape.heads * _SCALE_BYTES

    def start(self, network: Network, sizes: CacheSizes, max_rows: int) -> "CpuExecutor":
        return CpuExecutor(self, network, self.allocate_cache(network.cache_layout, sizes))

    def sample(self, logits: Floats, plan: SamplingPlan) -> list[Sampled]:
        return on_host.sample(logits, plan)

    def pack_matrix(
        self,
        parts: Sequence[torch.Tensor],
        bias: torch.Tensor | None = None,
    ) -> _core.Matrix:
        arrays = [self._array(part) for part in parts]
        return _core.Matrix(self._arena, arrays, _floats(bias))

    def pack_rounded(
        self,
        parts: Sequence[torch.Tensor],
        bias: torch.Tensor | None,
        bits: int,
    ) -> _core.Matrix:
        arrays = [self._array(part) for part in parts]
        return _core.Matrix(self._arena, arrays, _floats(bias), bits)

    def pack_narrow(self, parts: Sequence[Weights], bias: torch.Tensor | None = None) -> _core.Matrix:
        matrices = []
        for alike in narrow_matrices.alike_neighbours(parts):
            own_bias = None
            if bias is not None:
                outputs = sum(part.shape[0] for part in alike)
                own_bias, bias = bias.tensor_split([outputs])
            matrices.append(self._pack_alike(alike, own_bias))
        return _core.Matrix.stack(matrices)

    def unpack_matrix(self, matrix: _core.Matrix, first: int, count: int) -> torch.Tensor:
        return torch.from_numpy(matrix.unpack(first, count))

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> _core.Norm:
        return _core.Norm(weight.tolist(), epsilon)

    def pack_layer_norm(self, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> _core.Norm:
        return _core.Norm(weight.tolist(), epsilon, bias.tolist())

    def pack_attention(self, style: AttentionStyle) -> _core.AttentionStyle:
        return _core.AttentionStyle(
            style.frequencies.tolist(),
            style.long_frequencies.tolist(),
            style.axes,
            style.amplitude,
            style.scale,
            style.window,
            style.cap,
            style.looks_ahead,
            style.query_growth,
            style.growth_length,
        )

    def pack_sinks(self, scores: torch.Tensor) -> _core.Sinks:
        return _core.Sinks(scores.tolist())

    def pack_activation(self, name: ActivationName | EncoderActivationName) -> _core.Activation:
        return _core.Activation[name]

    def pack_recurrence(self, recurrence: Recurrence) -> _core.Recurrence:
        return recurrences.pack(recurrence)

    def pack_experts(self, matrices: Sequence[tuple[_core.Matrix, _core.Matrix]], style: ExpertsStyle) -> _core.Experts:
        core_style = _core.ExpertsStyle(
            style.active,
            self.pack_activation(style.activation),
            style.scoring == "sigmoid",
            style.normalizes,
            _floats(style.choice_bias),
            _floats(style.scales),
            style.is_interleaved,
            style.clamp,
        )
        return _core.Experts(matrices, core_style)

    def pack_adapter(self, updates: Mapping[int, Update]) -> _core.Adapter:
        return _core.Adapter([self._core_update(site, update) for site, update in updates.items()])

    def allocate_cache(self, layout: CacheLayout, sizes: CacheSizes) -> CpuCache:
        full = self._allocate(layout.full, sizes.blocks) if layout.full else None
        windowed = self._allocate(layout.windowed, sizes.window_blocks) if layout.windowed else None
        state = _core.State(layout.state.layers, layout.state.floats, sizes.state_slots) if layout.state else None
        return CpuCache(full, windowed, state)

    def begin(self, batch: Batch, cache: CpuCache) -> _core.Pass:
        spans = [_core_span(span) for span in batch.spans]
        ops = _core.Pass(self._workspace, cache.full, spans, cache.windowed)
        if cache.state:
            ops.use_state(cache.state, [(span.state.read, span.state.writes) for span in batch.spans if span.state])
        return ops

    def begin_encoder(self, inputs: torch.Tensor, terms: Terms, shape: CacheShape) -> tuple[_core.Pass, _core.Rows]:
        blocks = blocks_for(len(inputs))
        if (shape, blocks) not in self._encoder_caches:
            self._encoder_caches[shape, blocks] = self._allocate(shape, blocks)
        span = _core_span(BatchSpan(len(inputs), 0, tuple(range(blocks)), terms))
        ops = _core.Pass(self._workspace_for(len(inputs)), self._encoder_caches[shape, blocks], [span])
        return ops, _rows(ops, inputs)

    def project(
        self,
        inputs: torch.Tensor,
        matrix: _core.Matrix,
        terms: Terms,
        site: int,
    ) -> torch.Tensor:
        span = _core_span(BatchSpan(len(inputs), 0, (), terms))
        ops = _core.Pass(self._workspace_for(len(inputs)), None, [span])
        outputs = ops.linear(_rows(ops, inputs), matrix, site)
        return torch.from_numpy(ops.read(outputs))

    def vectors_at(
        self,
        adapter: _core.Adapter,
        site: int,
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        norm, shift = adapter.vectors_at(site)
        return _tensor(norm), _tensor(shift)

    def pack_image_memory(
        self,
        shape: CacheShape,
        tokens: int,
        layers: Iterable[torch.Tensor],
    ) -> _core.Cache:
        blocks = blocks_for(tokens)
        cache = self._allocate(shape, blocks)
        span = _core_span(BatchSpan(tokens, 0, tuple(range(blocks))))
        for layer, keys_and_values in enumerate(layers):
            ops = _core.Pass(self._workspace_for(tokens), cache, [span])
            rows = _rows(ops, keys_and_values)
            ops.store(rows, layer)
            ops.read(rows)  # which runs the queue
        return cache

    def _allocate(self, shape: CacheShape, blocks: int) -> _core.Cache:
        return _core.Cache(shape.layers, shape.heads, shape.head_size, blocks, self._cache_format)

    def _pack_alike(self, parts: Sequence[Weights], bias: torch.Tensor | None) -> _core.Matrix:
        if narrow := [part for part in parts if isinstance(part, NarrowWeights)]:
            return narrow_matrices.pack(self._arena, narrow, _floats(bias), exact=self.dtype == torch.float32)
        whole = [self._array(part) for part in parts if isinstance(part, torch.Tensor)]
        return _core.Matrix(self._arena, whole, _floats(bias), self.default_bits)

    def _core_update(self, site: int, update: Update) -> Any:
        """An update as the core takes it."""
        pairs = []
        for pair in update.pairs:
            pairs.append((self._array(pair.down), self._array(pair.up), pair.first_output, pair.scale))
        replacement = None
        if update.replacement:
            new = update.replacement
            replacement = (new.indices.tolist(), self._array(new.rows), _floats(new.bias))
        gain, shift = update.gain_and_shift or (None, None)
        return site, pairs, replacement, _floats(gain), _floats(shift), _floats(update.norm)

    def _workspace_for(self, rows: int) -> _core.Workspace:
        """A workspace keeps its buffers, so a large image gets one that goes when it is done."""
        if rows <= _MOST_ROWS_KEPT:
            return self._workspace
        return _core.Workspace(self.level, self.threads)

    def _array(self, tensor: torch.Tensor) -> NDArray[Any]:
        # Even a conversion that does nothing takes a call into torch.
        if tensor.dtype != self.dtype:
            tensor = tensor.to(self.dtype)
        tensor = tensor.contiguous()
        if self.dtype == torch.bfloat16:
            tensor = tensor.view(torch.uint16)  # numpy has no bfloat16
        return tensor.numpy()


@dataclass(frozen=True)
class CpuExecutor:
    backend: CpuBackend
    network: Network
    cache: CpuCache
    wants_prefixes_together = False

    def forward(self, batch: Batch) -> Floats:
        ops = self.backend.begin(batch, self.cache)
        return ops.read(ops.compute(partial(self.network.logits, ops, batch)))

    def forward_with_hidden(self, batch: Batch) -> tuple[Floats, Floats]:
        ops = self.backend.begin(batch, self.cache)
        logits, hidden = ops.compute(partial(self.network.logits_and_hidden, ops, batch))
        return ops.read(logits), ops.read(hidden)


def _core_span(span: BatchSpan) -> Any:
    image = span.image and (span.image.memory, span.image.first, span.image.stop)
    return (
        span.rows,
        span.first_position,
        span.blocks,
        span.terms,
        span.long_rope,
        span.rotary,
        image,
        span.window_blocks,
        span.bidirectional,
    )


def _rows(ops: _core.Pass, values: torch.Tensor) -> _core.Rows:
    rows = ops.blank(values.shape[1])
    ops.overwrite(rows, 0, values.contiguous().numpy())
    return rows


def _tensor(vector: list[float]) -> torch.Tensor | None:
    return torch.tensor(vector) if vector else None


def _floats(vector: torch.Tensor | None) -> list[float]:
    return [] if vector is None else vector.tolist()
