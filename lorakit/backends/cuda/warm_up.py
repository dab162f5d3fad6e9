"""Compiles the kernels, captures the graphs, checks them, and measures where cascade attention pays."""

from dataclasses import replace
from functools import partial

import torch
from transformers.utils.logging import tqdm

from lorakit.backends.cuda.buckets import Bucket, buckets_up_to
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.checking.self_check import SelfCheck
from lorakit.backends.cuda.graphs import Graphs, Layers, Variant
from lorakit.backends.torch.backend import TorchBackend
from lorakit.base.batch import BLOCK_TOKENS, Batch

_LEAST_CASCADE_ROWS = 4
_PREFIX_TOKENS = (512, 2048, 8192)
# Below this, a gain could be an error of the measurement.
_LEAST_GAIN = 1.03


@torch.inference_mode()
def warm_up(backend: TorchBackend, layers: Layers, cache: CudaCache, max_rows: int) -> Graphs:
    """Raises whatever goes wrong. No block of the cache may be in use."""
    graphs = Graphs(layers, cache, buckets_up_to(max_rows))
    building = "Building the CUDA kernels (minutes, the first time)"
    with cache.gpu.current(), tqdm(desc=building, total=len(graphs.buckets)) as progress:
        self_check = SelfCheck(backend, graphs)
        progress.set_description("Capturing CUDA graphs")
        # The largest goes first, so that the others fit in the memory that it leaves.
        for bucket in reversed(graphs.buckets):
            _capture_variants(graphs, self_check, bucket)
            progress.update()
        if graphs.cascade_thresholds:
            self_check.check(Variant(None, adapted=True, cascading=True))
    return graphs


def _capture_variants(graphs: Graphs, self_check: SelfCheck, bucket: Bucket) -> None:
    def capture(*, adapted: bool, cascading: bool) -> None:
        variant = Variant(bucket, adapted, cascading)
        graphs.capture(variant)
        self_check.check(variant)

    capture(adapted=False, cascading=False)
    capture(adapted=True, cascading=False)
    if bucket.rows < _LEAST_CASCADE_ROWS or not graphs.buffers[bucket].attention.can_cascade:
        return
    capture(adapted=False, cascading=True)
    threshold = _cascade_threshold(graphs, bucket)
    if threshold:
        capture(adapted=True, cascading=True)
        graphs.cascade_thresholds[bucket] = threshold


def _cascade_threshold(graphs: Graphs, bucket: Bucket) -> int | None:
    """Times whole steps, planning included, in which every row decodes after the same prefix."""
    gpu = graphs.cache.gpu
    scratch_block = graphs.cache.scratch_block
    padding = graphs.cache.padding
    for tokens in _PREFIX_TOKENS:
        prefix = [block % scratch_block for block in range(tokens // BLOCK_TOKENS)]
        window_blocks = padding.window_blocks * (len(prefix) + 1)
        span = replace(padding, first_position=tokens, blocks=(*prefix, scratch_block), window_blocks=window_blocks)
        batch = Batch((0,) * bucket.rows, (span,) * bucket.rows, tuple(range(bucket.rows)))
        plain = gpu.seconds(partial(graphs.run, batch, Variant(bucket)))
        cascading = gpu.seconds(partial(graphs.run, batch, Variant(bucket, cascading=True)))
        if plain > _LEAST_GAIN * cascading:
            return (bucket.rows - 1) * tokens
    return None
