"""Runs a step from a captured graph where one fits it, and operation by operation where none does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.inputs import InputBuffers, StepInputs
from lorakit.backends.cuda.operations import CudaPass, CudaRows
from lorakit.backends.cuda.pages import cascade_of, groups_of
from lorakit.backends.cuda.tiles import Tiling, tiling_of
from lorakit.backends.indexing import row_terms
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch

# A network's `logits`: its work on one batch, through the operations of a pass.
Layers = Callable[[Any, Batch], CudaRows]


class Variant(NamedTuple):
    """What decides which kernels a step starts. Which adapters it has does not."""

    bucket: Bucket | None = None  # None runs without a graph
    adapted: bool = False
    cascading: bool = False


class Graphs:
    def __init__(self, layers: Layers, cache: CudaCache, buckets: list[Bucket]) -> None:
        self.layers = layers
        self.cache = cache
        self.buckets = buckets
        # For a bucket in which cascade measured faster: how many reads of a token it has to save.
        self.cascade_thresholds: dict[Bucket, int] = {}
        self.buffers = {bucket: InputBuffers(cache, bucket) for bucket in (None, *buckets)}
        self._replays: dict[Variant, Callable[[], None]] = {}
        self._logits: torch.Tensor | None = None
        self._sites_without_kernels: set[int] = set()
        self._sites: set[int] = set()  # a vision tower's are not among them

    def choose(self, batch: Batch) -> Variant:
        tiling = tiling_of(row_terms(batch.spans))
        adapted = bool(tiling.tiles)
        bucket = self._nearest_bucket(len(batch.token_ids))
        cascading = self._cascade_pays(batch, bucket)
        if not (bucket.holds(batch, tiling) and self._needs_only_kernels(batch, tiling)):
            return Variant(None, adapted, cascading)
        return Variant(bucket, adapted, cascading and self._holds_cascade(batch, bucket))

    def run(self, batch: Batch, variant: Variant) -> torch.Tensor:
        """Gives [logit rows, vocabulary], on the GPU."""
        inputs = self.load(batch, variant)
        if variant.bucket is None:
            return self.layers(CudaPass(inputs), batch).values
        wanted = send(batch.logit_rows, self.cache.gpu.device, np.int64)
        self._replays[variant]()
        assert self._logits is not None
        return self._logits[wanted]

    def load(self, batch: Batch, variant: Variant) -> StepInputs:
        return self.buffers[variant.bucket].load(batch, variant.cascading, variant.adapted)

    def capture(self, variant: Variant) -> None:
        """Captures a step that is all padding."""
        inputs = self.load(Batch((), (), ()), variant)

        def run() -> None:
            ops = CudaPass(inputs)
            logits = self.layers(ops, inputs.batch).values
            self._sites_without_kernels = ops.sites_without_kernels
            self._sites = ops.sites
            # One for all graphs, which would otherwise each keep their own.
            if self._logits is None:
                self._logits = logits.new_empty(self.buckets[-1].rows, logits.shape[1])
            self._logits[: len(logits)].copy_(logits)

        self._replays[variant] = self.cache.gpu.capture(run)

    def _nearest_bucket(self, rows: int) -> Bucket:
        """The smallest that has so many rows, or else the largest."""
        return next((bucket for bucket in self.buckets if rows <= bucket.rows), self.buckets[-1])

    def _cascade_pays(self, batch: Batch, bucket: Bucket) -> bool:
        if bucket not in self.cascade_thresholds:
            return False
        saved_tokens = sum(group.saved_tokens for group in groups_of(batch.spans))
        return saved_tokens >= self.cascade_thresholds[bucket]

    def _holds_cascade(self, batch: Batch, bucket: Bucket) -> bool:
        padded = bucket.pad(batch, self.cache.padding)  # padding may need a reader of its own
        return bucket.holds_cascade(cascade_of(list(groups_of(padded.spans)), self.cache.scratch_block))

    def _needs_only_kernels(self, batch: Batch, tiling: Tiling) -> bool:
        """What runs through torch operations depends on the batch, so no graph has it."""
        if batch.image_rows or any(span.image or span.bidirectional for span in batch.spans):
            return False
        for adapter in tiling.adapters:
            if adapter.torch_sites & self._sites or adapter.updates.keys() & self._sites_without_kernels:
                return False
        return True
