"""The CUDA backend. Its weights are the reference backend's, so that one can take over without loading them again."""

from collections.abc import Mapping
from typing import Any

import torch

from lorakit.batch import Batch
from lorakit.kernels.backend import CacheShape, Update
from lorakit.kernels.cuda.adapter import CudaAdapter
from lorakit.kernels.cuda.cache import CudaCache
from lorakit.kernels.cuda.card import Card
from lorakit.kernels.cuda.operations import CudaPass
from lorakit.kernels.cuda.stage import Stage
from lorakit.kernels.reference import ReferencePass
from lorakit.kernels.reference_batched import BatchedBackend


class CudaBackend(BatchedBackend):
    name = "cuda"

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        super().__init__(card.device, dtype)
        self._card = card

    def allocate_cache(self, shape: CacheShape, blocks: int) -> Any:
        return CudaCache(shape, blocks, self.dtype, self._card)

    def begin(self, batch: Batch, cache: Any) -> ReferencePass:
        """A pass on its own. An engine's steps go through `Graphs`, which keeps FlashInfer's wrappers between them."""
        return CudaPass(Stage(cache).load(batch))

    def _place_adapter(self, updates: Mapping[int, Update]) -> CudaAdapter:
        return CudaAdapter(updates, self.dtype, self._card.upload)
