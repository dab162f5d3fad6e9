"""Brings what a step needs to the GPU, and plans its attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lorakit.backends.cuda.attention import PagedAttention
from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.lora_kernels import LoraTables
from lorakit.backends.cuda.pages import cache_slots, cascade_of, groups_of
from lorakit.backends.cuda.state_kernels import KernelScanner, Pause, Run, runs_of
from lorakit.backends.cuda.tiles import RowTile, TileTerm, Tiling, tiling_of
from lorakit.backends.indexing import rotary_positions, row_long_rope, row_positions, row_terms
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch, BatchSpan


@dataclass(frozen=True)
class StepInputs:
    """A batch, and its tensors on the GPU. Their last dimension is the rows."""

    batch: Batch
    buffers: "InputBuffers"
    slots: torch.Tensor  # in the cache: for the layers without a window, and for those with one
    token_ids: torch.Tensor
    positions: torch.Tensor
    rotary: torch.Tensor  # a position for each of M-RoPE's three axes
    long_rope: torch.Tensor
    is_shared: torch.Tensor  # whether the row reads a shared prefix by cascade
    tiling: Tiling
    tables: LoraTables | None
    scanner: KernelScanner | None  # for a model with recurrent layers


class InputBuffers:
    """With a bucket, every step lands in the same tensors, where a captured graph finds it."""

    def __init__(self, cache: CudaCache, bucket: Bucket | None = None) -> None:
        self.cache = cache
        self.bucket = bucket
        self.attention = PagedAttention(cache, bucket)
        self._tensors: dict[str, torch.Tensor] = {}

    def load(self, batch: Batch, cascading: bool = False, always_adapted: bool = False) -> StepInputs:
        # A plan travels through pinned memory that the next one overwrites. Unless the step before
        # failed, its results have been read, and there is nothing to wait for.
        self.cache.gpu.synchronize()
        if self.bucket:
            batch = self.bucket.pad(batch, self.cache.padding)
        spans = batch.spans
        cascade = cascade_of(list(groups_of(spans)), self.cache.scratch_block) if cascading else None
        with self.cache.gpu.current():
            self.attention.plan(spans, cascade)

        # Arrays of one type travel in one copy.
        no_slots = [0] * len(batch.token_ids)
        full_slots = cache_slots(spans) if self.cache.full else no_slots
        window_slots = cache_slots(spans, is_windowed=True) if self.cache.windowed else no_slots
        positions = row_positions(spans)
        numbers = np.vstack([full_slots, window_slots, batch.token_ids, positions, rotary_positions(spans).T])
        is_shared = cascade.is_shared if cascade else [False] * len(batch.token_ids)
        flags = np.array([row_long_rope(spans), is_shared])
        sent_numbers = self._put("numbers", numbers)
        sent_flags = self._put("flags", flags)
        tiling = tiling_of(row_terms(spans))
        return StepInputs(
            batch=batch,
            buffers=self,
            slots=sent_numbers[:2],
            token_ids=sent_numbers[2],
            positions=sent_numbers[3],
            rotary=sent_numbers[4:],
            long_rope=sent_flags[0],
            is_shared=sent_flags[1],
            tiling=tiling,
            tables=self.load_tiling(tiling) if tiling.tiles or always_adapted else None,
            scanner=None if self.cache.state is None else self._load_runs(spans),
        )

    def load_tiling(self, tiling: Tiling) -> LoraTables:
        bucket = self.bucket
        tiles = tiling.tiles
        terms = tiling.terms
        if bucket:
            tiles = tiles + [RowTile()] * (bucket.rows - len(tiles))
            terms = terms + [TileTerm()] * (bucket.terms - len(terms))
        return LoraTables(
            tiles=self._put("tiles", np.array(tiles, np.int64)),
            terms=self._put("terms", np.array(terms, np.int64)),
            shrunk_rows=bucket.terms if bucket else tiling.shrunk_rows,
            max_ranks=bucket.ranks if bucket else tiling.max_ranks,
        )

    def _load_runs(self, spans: Sequence[BatchSpan]) -> KernelScanner:
        runs, pauses = runs_of(spans)
        if self.bucket:
            runs += [Run()] * (self.bucket.rows - len(runs))
            pauses += [Pause()] * (self.bucket.pauses - len(pauses))
        return KernelScanner(
            runs=self._put("runs", np.array(runs, np.int64)),
            pauses=self._put("pauses", np.array(pauses, np.int64)),
        )

    def _put(self, name: str, array: NDArray[Any]) -> torch.Tensor:
        sent = send(array, self.cache.gpu.device)
        if self.bucket is None:
            return sent
        if name not in self._tensors:
            self._tensors[name] = torch.empty_like(sent)
        return self._tensors[name].copy_(sent)
