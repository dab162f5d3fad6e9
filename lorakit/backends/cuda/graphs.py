"""Runs a step from a captured graph where one fits it, and operation by operation where none does."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.operations import CudaPass
from lorakit.backends.cuda.pages import cascade_of, groups_of
from lorakit.backends.cuda.stage import Stage, Step
from lorakit.backends.cuda.tiles import Tiling, tiling_of
from lorakit.backends.indexing import row_terms
from lorakit.backends.protocol import Pass, Rows
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch

# A decoder's work on one batch, up to its logits.
Layers = Callable[[Pass, Batch], Rows]


class Variant(NamedTuple):
    """What decides which kernels a step starts. Which adapters it has does not."""

    bucket: Bucket | None  # None runs without a graph
    adapted: bool
    cascading: bool


class Graphs:
    def __init__(self, layers: Layers, cache: CudaCache, buckets: list[Bucket]) -> None:
        self.layers = layers
        self.cache = cache
        self.buckets = buckets
        # For a bucket in which cascade measured faster, how many reads of a token it has to save for that.
        self.cascade_thresholds: dict[Bucket, int] = {}
        self.stages = {bucket: Stage(cache, bucket) for bucket in (None, *buckets)}
        self._replays: dict[Variant, Callable[[], None]] = {}
        self._logits: torch.Tensor | None = None
        self._embedding_site = -1
        self._sites: set[int] = set()  # a vision tower's are not among them

    def choose(self, batch: Batch) -> Variant:
        tiling = tiling_of(row_terms(batch.spans))
        bucket = next((each for each in self.buckets if len(batch.token_ids) <= each.rows), self.buckets[-1])
        fits = bucket.holds(batch, tiling) and self._needs_only_kernels(batch, tiling)
        cascading = False
        if threshold := self.cascade_thresholds.get(bucket):
            groups = list(groups_of(batch.spans))
            cascading = sum(group.saved_tokens for group in groups) >= threshold
            if cascading and fits:  # padding may need a reader of its own
                padded = list(groups_of(bucket.pad(batch, self.cache.scratch_block).spans))
                cascading = bucket.holds_cascade(cascade_of(padded, self.cache.scratch_block))
        return Variant(bucket if fits else None, bool(tiling.tiles), cascading)

    def run(self, batch: Batch, variant: Variant) -> torch.Tensor:
        step = self.load(batch, variant)
        if variant.bucket is None:
            logits: torch.Tensor = self.layers(CudaPass(step), batch).values
            return logits
        wanted = send(batch.logit_rows, self.cache.pages.device, np.int64)
        self._replays[variant]()
        assert self._logits is not None
        return self._logits[wanted]

    def load(self, batch: Batch, variant: Variant) -> Step:
        return self.stages[variant.bucket].load(batch, variant.cascading, variant.adapted)

    def capture(self, variant: Variant) -> None:
        """Captures a step that is all padding."""
        step = self.load(Batch((), (), ()), variant)

        def run() -> None:
            logits = self.layers(ops := CudaPass(step), step.batch).values
            self._embedding_site, self._sites = ops.embedding_site, ops.sites
            if self._logits is None:  # one for all graphs, which would otherwise each keep their own
                self._logits = logits.new_empty(self.buckets[-1].rows, logits.shape[1])
            self._logits[: len(logits)].copy_(logits)

        self._replays[variant] = self.cache.gpu.capture(run)

    def _needs_only_kernels(self, batch: Batch, tiling: Tiling) -> bool:
        """What runs through torch operations depends on the batch, so no graph has it."""
        if batch.image_rows or any(span.image for span in batch.spans):
            return False
        return not any(
            each.torch_sites & self._sites or self._embedding_site in each.updates for each in tiling.adapters
        )
