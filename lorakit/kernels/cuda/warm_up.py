"""Compiles the kernels, captures the graphs, checks them, and measures where cascade attention pays."""

from collections.abc import Iterable
from functools import partial

import torch
from rich.console import Console
from rich.progress import track

from lorakit.batch import BLOCK_TOKENS, Batch, BatchSpan
from lorakit.kernels.cuda.backend import CudaBackend
from lorakit.kernels.cuda.buckets import Bucket, buckets_up_to
from lorakit.kernels.cuda.cache import CudaCache
from lorakit.kernels.cuda.graphs import Graphs, Layers, Variant
from lorakit.kernels.cuda.self_check import SelfCheck

_LEAST_CASCADE_ROWS = 4
_PREFIX_TOKENS = (512, 2048, 8192)
# Below this, a gain could be an error of the measurement.
_LEAST_GAIN = 1.03


@torch.inference_mode()
def warm_up(backend: CudaBackend, layers: Layers, cache: CudaCache, most_rows: int) -> Graphs:
    """Raises whatever goes wrong. No block of the cache may be in use."""
    graphs, console = Graphs(layers, cache, buckets_up_to(most_rows)), Console(stderr=True)
    with cache.card.current():
        with console.status("Building the CUDA kernels. The first time, that takes a few minutes."):
            check = SelfCheck(backend, graphs)
        # The largest goes first, so that the others fit in the memory that it leaves.
        shown = console.is_terminal or console.is_jupyter
        for bucket in track(graphs.buckets[::-1], "Capturing CUDA graphs", console=console, disable=not shown):
            _capture(graphs, check, [Variant(bucket, False, False), Variant(bucket, True, False)])
            if bucket.rows >= _LEAST_CASCADE_ROWS and graphs.stages[bucket].attention.gains_by_cascade:
                _capture(graphs, check, [Variant(bucket, False, True)])
                if threshold := _cascade_threshold(graphs, bucket):
                    _capture(graphs, check, [Variant(bucket, True, True)])
                    graphs.cascade_thresholds[bucket] = threshold
        if graphs.cascade_thresholds:
            check.check(Variant(None, True, True))
    return graphs


def _capture(graphs: Graphs, check: SelfCheck, variants: Iterable[Variant]) -> None:
    for variant in variants:
        graphs.capture(variant)
        check.check(variant)


def _cascade_threshold(graphs: Graphs, bucket: Bucket) -> int | None:
    """Times whole steps, planning included, in which every row decodes after the same prefix."""
    cache = graphs.cache
    for tokens in _PREFIX_TOKENS:
        prefix = (block % cache.scratch_block for block in range(tokens // BLOCK_TOKENS))
        spans = (BatchSpan(1, tokens, (*prefix, cache.scratch_block)),) * bucket.rows
        batch = Batch((0,) * bucket.rows, spans, tuple(range(bucket.rows)))
        plain, cascading = (
            cache.card.seconds(partial(graphs.run, batch, Variant(bucket, False, each))) for each in (False, True)
        )
        if plain > _LEAST_GAIN * cascading:
            return (bucket.rows - 1) * tokens
    return None
