"""Random steps of attention, and their answer from the reference backend."""

import random
from dataclasses import replace

import torch

from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.pages import cache_slots, cascade_of, groups_of
from lorakit.backends.indexing import first_seen
from lorakit.backends.protocol import AttentionStyle, CacheLayout, CacheShape, CacheSizes
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.reference import ReferencePass
from lorakit.base.batch import BLOCK_TOKENS, NO_BLOCK, Batch, BatchSpan, blocks_for

BLOCKS = 200


def random_spans(seed, most_rows):
    """Neighbours often begin with the same blocks, for different lengths. Some hold a spare block."""
    chance = random.Random(seed)
    free, spans, document = chance.sample(range(BLOCKS), BLOCKS), [], []
    while (
        (room := most_rows - sum(span.rows for span in spans))
        and len(spans) < 12
        and (not spans or chance.random() < 0.9)
    ):
        document = document if chance.random() < 0.7 and spans else [free.pop() for _ in range(4)]
        shared = document[: chance.choice([0, 1, 3, 4, 4])]
        rows, past = (
            min(room, chance.choice([1, 1, 1, 2, 5, 17])),
            len(shared) * BLOCK_TOKENS + chance.choice([0, 7, 15, 16, 31]),
        )
        own = [free.pop() for _ in range(blocks_for(past + rows) - len(shared) + chance.randrange(2))]
        spans.append(BatchSpan(rows, past, (*shared, *own)))
    return tuple(spans)


def style_of(head_size, window=0, cap=0.0):
    return AttentionStyle(torch.empty(0), torch.empty(0), 1.0, head_size**-0.5, window, cap)


def random_cache(gpu, kv_heads, head_size, dtype):
    shape = CacheShape(1, kv_heads, head_size)
    cache = CudaCache(CacheLayout(shape, shape), CacheSizes(BLOCKS, 2 * BLOCKS), dtype, gpu)
    chance = torch.Generator().manual_seed(0)
    for group in (cache.full, cache.windowed):
        group.slots.copy_(torch.randn(group.slots.shape, generator=chance))
    return cache


def with_window_blocks(spans, window):
    """They have other numbers than the full layers' blocks, and those before the window are gone."""
    changed = []
    for span in spans:
        gone = first_seen(span, window) // BLOCK_TOKENS
        kept = [block + BLOCKS for block in span.blocks[gone:]]
        changed.append(replace(span, window_blocks=(NO_BLOCK,) * gone + tuple(kept)))
    return tuple(changed)


def run_a_step(attention, cache, bucket, spans, query_heads, style, cascading):
    """Gives the queries and the results of the spans' rows, or None if the bucket cannot hold their cascade."""
    group = cache.group(style.window)
    rows, size = sum(span.rows for span in spans), group.shape.head_size
    spans = with_window_blocks(spans, style.window)
    spans = bucket.pad(Batch((0,) * rows, spans, ()), cache.padding).spans if bucket else spans
    cascade = cascade_of(list(groups_of(spans)), cache.scratch_block) if cascading else None
    if bucket and cascade and not bucket.holds_cascade(cascade):
        return None
    queries = group.pages.new_zeros(bucket.rows if bucket else rows, query_heads, group.pages.shape[-1])
    queries[..., :size] = 2 * torch.randn(queries[..., :size].shape, generator=torch.Generator().manual_seed(rows))
    attention.plan(spans, cascade)
    is_shared = torch.from_numpy(cascade.is_shared).to(queries.device) if cascade else None
    return queries[:rows, :, :size], attention.run(queries, 0, style, is_shared)[:rows, :, :size]


def error_of_a_step(attention, cache, bucket, spans, query_heads, style, cascading):
    if not (ran := run_a_step(attention, cache, bucket, spans, query_heads, style, cascading)):
        return None
    (queries, got), slots = ran, cache.group(style.window).slots.to(torch.float32, copy=True)
    spans = with_window_blocks(spans, style.window)
    reference = ReferencePass(Batch((0,) * len(got), spans, ()), TorchCache(slots.device, slots, slots))
    keys, values = slots[0][:, cache_slots(spans, style.window > 0)]
    return float((got - reference.attend(queries, keys, values, 0, style)).abs().max())
