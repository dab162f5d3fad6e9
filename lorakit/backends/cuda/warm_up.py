"""Compiles the kernels, captures the graphs, checks them, and measures where cascade attention pays."""

from functools import partial

import torch
from transformers.utils.logging import tqdm

from lorakit.backends.cuda.buckets import Bucket, buckets_up_to
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.graphs import Graphs, Layers, Variant
from lorakit.backends.cuda.self_check import SelfCheck
from lorakit.backends.torch.backend import TorchBackend
from lorakit.base.batch import BLOCK_TOKENS, Batch, BatchSpan

_LEAST_CASCADE_ROWS = 4
_PREFIX_TOKENS = (512, 2048, 8192)
# Below this, a gain could be an error of the measurement.
_LEAST_GAIN = 1.03


@torch.inference_mode()
def warm_up(backend: TorchBackend, layers: Layers, cache: CudaCache, most_rows: int) -> Graphs:
    """Raises whatever goes wrong. No block of the cache may be in use."""
    graphs = Graphs(layers, cache, buckets_up_to(most_rows))
    first_stage = "Building the CUDA kernels (minutes, the first time)"
    with cache.gpu.current(), tqdm(desc=first_stage, total=len(graphs.buckets)) as progress:
        check = SelfCheck(backend, graphs)
        progress.set_description("Capturing CUDA graphs")
        # The largest goes first, so that the others fit in the memory that it leaves.
        for bucket in reversed(graphs.buckets):
            _prepare(graphs, check, bucket)
            progress.update()
        if graphs.cascade_thresholds:
            check.check(Variant(None, True, True))
    return graphs


def _prepare(graphs: Graphs, check: SelfCheck, bucket: Bucket) -> None:
    def capture(*, adapted: bool, cascading: bool) -> None:
        graphs.capture(variant := Variant(bucket, adapted, cascading))
        check.check(variant)

    capture(adapted=False, cascading=False)
    capture(adapted=True, cascading=False)
    if bucket.rows >= _LEAST_CASCADE_ROWS and graphs.stages[bucket].attention.gains_by_cascade:
        capture(adapted=False, cascading=True)
        if threshold := _cascade_threshold(graphs, bucket):
            capture(adapted=True, cascading=True)
            graphs.cascade_thresholds[bucket] = threshold


def _cascade_threshold(graphs: Graphs, bucket: Bucket) -> int | None:
    """Times whole steps, planning included, in which every row decodes after the same prefix."""
    cache = graphs.cache
    for tokens in _PREFIX_TOKENS:
        prefix = (block % cache.scratch_block for block in range(tokens // BLOCK_TOKENS))
        spans = (BatchSpan(1, tokens, (*prefix, cache.scratch_block)),) * bucket.rows
        batch = Batch((0,) * bucket.rows, spans, tuple(range(bucket.rows)))
        plain, cascading = (
            cache.gpu.seconds(partial(graphs.run, batch, Variant(bucket, False, each))) for each in (False, True)
        )
        if plain > _LEAST_GAIN * cascading:
            return (bucket.rows - 1) * tokens
    return None
