"""Brings what a step needs to the GPU, and plans its attention."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lorakit.backends.cuda.attention import PagedAttention
from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.lora_kernels import LoraTables
from lorakit.backends.cuda.pages import cache_slots, cascade_of, groups_of
from lorakit.backends.cuda.tiles import Term, Tile, Tiling, tiling_of
from lorakit.backends.indexing import rotary_positions, row_terms
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch


@dataclass(frozen=True)
class Step:
    """A batch, and its tensors on the GPU. Their last dimension is the rows."""

    batch: Batch
    stage: "Stage"
    slots: torch.Tensor
    token_ids: torch.Tensor
    rotary: torch.Tensor  # a position for each of M-RoPE's three axes
    long_rope: torch.Tensor
    is_shared: torch.Tensor
    tiling: Tiling
    tables: LoraTables | None


class Stage:
    """With a bucket, every step lands in the same tensors, so a graph that was captured on them sees it."""

    def __init__(self, cache: CudaCache, bucket: Bucket | None = None) -> None:
        self.cache = cache
        self.bucket = bucket
        self.attention = PagedAttention(cache, bucket)
        self._buffers: dict[str, torch.Tensor] = {}

    def load(self, batch: Batch, cascading: bool = False, always_adapted: bool = False) -> Step:
        # A plan travels through pinned memory that the next one overwrites. Unless the step before failed, its
        # results have been read, and there is nothing to wait for.
        self.cache.gpu.synchronize()
        batch = self.bucket.pad(batch, self.cache.scratch_block) if self.bucket else batch
        spans, tiling = batch.spans, tiling_of(row_terms(batch.spans))
        cascade = cascade_of(list(groups_of(spans)), self.cache.scratch_block) if cascading else None
        with self.cache.gpu.current():
            self.attention.plan(spans, cascade)
        long_rope = [span.long_rope for span in spans for _ in range(span.rows)]
        is_shared = cascade.is_shared if cascade else [False] * len(long_rope)
        numbers = self._put("numbers", np.vstack([cache_slots(spans), batch.token_ids, rotary_positions(spans).T]))
        flags = self._put("flags", np.array([long_rope, is_shared]))
        tables = self.load_tiling(tiling) if tiling.tiles or always_adapted else None
        return Step(batch, self, numbers[0], numbers[1], numbers[2:], flags[0], flags[1], tiling, tables)

    def load_tiling(self, tiling: Tiling) -> LoraTables:
        tiles, terms, slots, widest = tiling.tiles, tiling.terms, tiling.slots, tiling.widest
        if bucket := self.bucket:
            tiles = tiles + [Tile()] * (bucket.rows - len(tiles))
            terms = terms + [Term()] * (bucket.terms - len(terms))
            slots, widest = bucket.terms, bucket.ranks
        tables = self._put("tiles", np.array(tiles, np.int64)), self._put("terms", np.array(terms, np.int64))
        return LoraTables(*tables, slots, widest)

    def _put(self, name: str, array: np.ndarray[Any, Any]) -> torch.Tensor:
        sent = send(array, self.cache.pages.device)
        if self.bucket is None:
            return sent
        if name not in self._buffers:
            self._buffers[name] = torch.empty_like(sent)
        return self._buffers[name].copy_(sent)
