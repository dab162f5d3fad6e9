"""The compiled backend: hands torch's tensors to the C++ core in `csrc/`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from lorakit.backends.cpu import _core
from lorakit.backends.protocol import ActivationName, AttentionStyle, CacheShape, Update
from lorakit.base.batch import Batch, BatchSpan, Terms, blocks_for

# Address space, not memory: only what weights fill becomes resident.
_ARENA_CHUNK_BYTES = 256 * 2**20
_MOST_ROWS_KEPT = 2048


class CpuBackend:
    name = "cpu"

    def __init__(self, dtype: torch.dtype, level: str, threads: int) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.level = level
        self.threads = threads
        self._arena = _core.Arena(_ARENA_CHUNK_BYTES)
        self._workspace = _core.Workspace(level, threads)

    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> _core.Matrix:
        arrays = [self._array(part) for part in parts]
        return _core.Matrix(self._arena, arrays, _floats(bias))

    def pack_int8(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> _core.Matrix:
        return _core.Matrix(self._arena, [self._array(part) for part in parts], _floats(bias), quantize=True)

    def unpack_matrix(self, matrix: _core.Matrix, first: int, count: int) -> torch.Tensor:
        return torch.from_numpy(matrix.unpack(first, count))

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> _core.Norm:
        return _core.Norm(weight.tolist(), epsilon)

    def pack_attention(self, style: AttentionStyle) -> _core.AttentionStyle:
        frequencies = style.frequencies.tolist(), style.long_frequencies.tolist()
        return _core.AttentionStyle(*frequencies, style.axes, style.amplitude, style.scale, style.window, style.cap)

    def pack_activation(self, name: ActivationName) -> _core.Activation:
        return _core.Activation[name]

    def pack_adapter(self, updates: Mapping[int, Update]) -> _core.Adapter:
        sites = []
        for site, update in updates.items():
            pairs = [
                (self._array(pair.down), self._array(pair.up), pair.first_output, pair.scale) for pair in update.pairs
            ]
            new = update.replacement
            replacement = (new.indices.tolist(), self._array(new.rows), _floats(new.bias)) if new else None
            gain, shift = update.gain_and_shift or (None, None)
            sites.append((site, pairs, replacement, _floats(gain), _floats(shift), _floats(update.norm)))
        return _core.Adapter(sites)

    def allocate_cache(self, shape: CacheShape, blocks: int) -> _core.Cache:
        layout = _core.Format.float32 if self.dtype == torch.float32 else _core.Format.bfloat16
        return _core.Cache(shape.layers, shape.heads, shape.head_size, blocks, layout)

    def begin(self, batch: Batch, cache: _core.Cache) -> _core.Pass:
        return _core.Pass(self._workspace, cache, [_span(span) for span in batch.spans])

    def project(self, inputs: torch.Tensor, matrix: _core.Matrix, terms: Terms, site: int) -> torch.Tensor:
        ops = _core.Pass(self._workspace_for(len(inputs)), None, [_span(BatchSpan(len(inputs), 0, (), terms))])
        return torch.from_numpy(ops.read(ops.linear(_rows(ops, inputs), matrix, site)))

    def vectors_at(self, adapter: _core.Adapter, site: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        norm, shift = (torch.tensor(vector) if vector else None for vector in adapter.vectors_at(site))
        return norm, shift

    def pack_image_memory(self, shape: CacheShape, tokens: int, layers: Iterable[torch.Tensor]) -> _core.Cache:
        cache = self.allocate_cache(shape, blocks_for(tokens))
        span = _span(BatchSpan(tokens, 0, tuple(range(blocks_for(tokens)))))
        for layer, keys_and_values in enumerate(layers):
            ops = _core.Pass(self._workspace_for(tokens), cache, [span])
            ops.store(rows := _rows(ops, keys_and_values), layer)
            ops.read(rows)
        return cache

    def _workspace_for(self, rows: int) -> _core.Workspace:
        """A workspace keeps its buffers, so a large image gets one that goes when it is done."""
        return self._workspace if rows <= _MOST_ROWS_KEPT else _core.Workspace(self.level, self.threads)

    def _array(self, tensor: torch.Tensor) -> NDArray[Any]:
        tensor = (tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)).contiguous()
        return (tensor.view(torch.uint16) if self.dtype == torch.bfloat16 else tensor).numpy()


def _span(span: BatchSpan) -> Any:
    image = span.image and (span.image.memory, span.image.first, span.image.stop)
    return span.rows, span.first_position, span.blocks, span.terms, span.long_rope, span.rotary, image


def _rows(ops: _core.Pass, values: torch.Tensor) -> _core.Rows:
    ops.overwrite(rows := ops.blank(values.shape[1]), 0, values.contiguous().numpy())
    return rows


def _floats(vector: torch.Tensor | None) -> list[float]:
    return [] if vector is None else vector.tolist()
