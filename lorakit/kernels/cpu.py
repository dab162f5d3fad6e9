"""The compiled backend: hands torch's tensors to the C++ core in `csrc/`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from lorakit.batch import Batch
from lorakit.kernels import _core
from lorakit.kernels.backend import CacheShape, LoraPair

# Address space, not memory: only what weights fill becomes resident.
_ARENA_CHUNK_BYTES = 256 * 2**20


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
        return _core.Matrix(self._arena, arrays, [] if bias is None else bias.tolist())

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> _core.Norm:
        return _core.Norm(weight.tolist(), epsilon)

    def pack_rope(self, frequencies: torch.Tensor, amplitude: float) -> _core.Rope:
        return _core.Rope(frequencies.tolist(), amplitude)

    def pack_adapter(self, sites: Mapping[int, Sequence[LoraPair]]) -> _core.Adapter:
        def arrays(pair: LoraPair) -> tuple[NDArray[Any], NDArray[Any], int, float]:
            return self._array(pair.down), self._array(pair.up), pair.first_output, pair.scale

        return _core.Adapter([(site, [arrays(pair) for pair in pairs]) for site, pairs in sites.items()])

    def allocate_cache(self, shape: CacheShape, blocks: int) -> _core.Cache:
        layout = _core.Format.float32 if self.dtype == torch.float32 else _core.Format.bfloat16
        return _core.Cache(shape.layers, shape.heads, shape.head_size, blocks, layout)

    def begin(self, batch: Batch, cache: _core.Cache) -> _core.Pass:
        spans = [(span.rows, span.first_position, span.blocks, span.adapter) for span in batch.spans]
        return _core.Pass(self._workspace, cache, spans)

    def _array(self, tensor: torch.Tensor) -> NDArray[Any]:
        tensor = tensor.to(self.dtype).contiguous()
        return (tensor.view(torch.uint16) if self.dtype == torch.bfloat16 else tensor).numpy()
