"""The CUDA backend. Its weights are the reference backend's, so that one can take over without loading them again."""

from collections.abc import Mapping
from typing import Any

import torch

from lorakit.backends.cuda.adapter import CudaAdapter
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.gpu import Gpu
from lorakit.backends.cuda.operations import CudaPass
from lorakit.backends.cuda.stage import Stage
from lorakit.backends.protocol import CacheShape, Update
from lorakit.backends.torch.batched import BatchedBackend
from lorakit.backends.torch.reference import ReferencePass
from lorakit.base.batch import Batch


class CudaBackend(BatchedBackend):
    name = "cuda"

    def __init__(self, card: Gpu, dtype: torch.dtype) -> None:
        super().__init__(card.device, dtype)
        self._card = card

    def allocate_cache(self, shape: CacheShape, blocks: int) -> Any:
        return CudaCache(shape, blocks, self.dtype, self._card)

    def begin(self, batch: Batch, cache: Any) -> ReferencePass:
        """A pass on its own. An engine's steps go through `Graphs`, which keeps FlashInfer's wrappers between them."""
        return CudaPass(Stage(cache).load(batch))

    def _place_adapter(self, updates: Mapping[int, Update]) -> CudaAdapter:
        return CudaAdapter(updates, self.dtype, self._card.upload)
