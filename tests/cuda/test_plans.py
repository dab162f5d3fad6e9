"""Page tables, cascade levels, padding and buckets, tested by computing attention from them."""

from types import SimpleNamespace

import attention_cases as cases
import pytest

from lorakit import LorakitError
from lorakit.backends.cuda import warm_up
from lorakit.backends.cuda.attention import PagedAttention
from lorakit.backends.cuda.buckets import Bucket, buckets_up_to
from lorakit.backends.cuda.graphs import Graphs
from lorakit.backends.cuda.pages import Reader, cascade_of, groups_of, padded_head_size
from lorakit.backends.cuda.tiles import TileTerm, Tiling, tiling_of
from lorakit.base.batch import Batch, BatchSpan, StateSlots

SCRATCH = 99


@pytest.mark.parametrize("bucket", [None, Bucket(32)], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_size", "window", "cap"),
    [
        (4, 1, 64, 0, 0.0),
        (7, 1, 80, 0, 3.0),
        (2, 2, 96, 17, 0.0),
        (10, 2, 256, 16, 3.0),
        (2, 1, 128, 1, 0.0),
        (8, 1, 512, 0, 0.0),
    ],
)
def test_attention_from_the_plan_is_the_references(gpu, narrow, bucket, query_heads, kv_heads, head_size, window, cap):
    cache = cases.random_cache(gpu, kv_heads, head_size, narrow)
    attention, style = PagedAttention(cache, bucket), cases.style_of(head_size, window, cap)
    steps = [(cases.random_spans(seed, 32), cascading) for seed in range(8) for cascading in (False, True)]
    assert sum(group.blocks > 0 for spans, _ in steps for group in groups_of(spans)) > 10
    for spans, cascading in steps:
        assert cases.error_of_a_step(attention, cache, bucket, spans, query_heads, style, cascading) < 0.04


def decoding(*blocks, rows=1):
    return BatchSpan(rows, 16 * (len(blocks) - 1) + 5, blocks)


def test_a_shared_prefix_is_read_once():
    spans = [decoding(7, 8), decoding(9), decoding(1, 2, 3), decoding(1, 2, 4, rows=3), decoding(1, 2, 5, 6)]
    cascade = cascade_of(list(groups_of(spans)), SCRATCH)
    assert cascade.shared == [Reader(2, (SCRATCH,), 1), Reader(5, (1, 2, 3), 32)]
    assert cascade.own[2:] == [Reader(1, (3,), 6), Reader(3, (4,), 8), Reader(1, (5, 6), 22)]
    assert cascade.is_shared.tolist() == [False] * 2 + [True] * 5


def test_a_short_common_prefix_does_not_break_up_long_ones():
    spans = [decoding(1, *range(first, first + 9), own) for first in (10, 30) for own in (50, 51)]
    assert [(len(group.spans), group.blocks) for group in groups_of(spans)] == [(2, 10), (2, 10)]


def test_a_block_that_rows_of_the_step_write_is_not_shared():
    """The two halves of one request, where an activated LoRA begins."""
    spans = [BatchSpan(20, 17, (1, 2, 3)), BatchSpan(3, 37, (1, 2, 3))]
    assert [group.blocks for group in groups_of(spans)] == [1]


def test_head_sizes(gpu, narrow):
    assert [padded_head_size(size) for size in (12, 64, 80, 96, 256, 512)] == [64, 64, 128, 128, 256, 512]
    with pytest.raises(LorakitError, match="these have 576"):
        cases.random_cache(gpu, 1, 576, narrow)


@pytest.mark.parametrize(("rows", "largest"), [(1, 1), (2, 2), (50, 64), (64, 64), (2048, 256)])
def test_the_largest_bucket_holds_the_largest_step(rows, largest):
    assert buckets_up_to(rows)[-1].rows == largest


def test_a_bucket_refuses_what_would_overrun_a_buffer():
    class Adapter:
        max_ranks = 385

    def holds(*spans, shrunk_rows=0, adapters=()):
        batch = Batch((0,) * sum(span.rows for span in spans), spans, ())
        return Bucket(128, pages=300).holds(batch, Tiling([], [TileTerm()] * shrunk_rows, shrunk_rows, set(adapters)))

    assert holds(decoding(1, rows=64), decoding(2, rows=64), shrunk_rows=144)
    assert not holds(decoding(1, rows=64), decoding(2, rows=65))
    assert not holds(decoding(1, rows=66))
    assert not holds(decoding(*range(45)))
    assert not holds(BatchSpan(1, 0, (), window_blocks=tuple(range(45))))
    assert not holds(BatchSpan(1, 0, (), state=StateSlots(0, ((1, 1),) * 257)))
    assert not holds(decoding(1), shrunk_rows=145)
    assert not holds(decoding(1), adapters=[Adapter()])


@pytest.mark.parametrize(("pays_from", "threshold"), [(0, 7 * 512), (2000, 7 * 2048), (10**6, None)])
def test_cascade_is_used_from_where_it_measured_faster(pays_from, threshold):
    def seconds_of(batch, variant):
        (group,) = groups_of(batch.spans)
        assert variant.bucket.holds(batch, tiling_of([]))
        return 1.0 if not variant.cascading else 0.9 if 16 * group.blocks >= pays_from else 0.99

    padding = BatchSpan(1, 0, (SCRATCH,), window_blocks=(SCRATCH,))
    cache = SimpleNamespace(scratch_block=SCRATCH, padding=padding, gpu=SimpleNamespace(seconds=lambda run: run()))
    graphs = Graphs(None, cache, [Bucket(8)])
    graphs.run = seconds_of
    assert warm_up._cascade_threshold(graphs, Bucket(8)) == threshold
    graphs.cascade_thresholds = {Bucket(8): threshold} if threshold else {}
    for blocks in (31, 32, 127, 128):
        batch = Batch((0,) * 8, tuple(decoding(*range(blocks), 200 + index) for index in range(8)), ())
        assert graphs.choose(batch).cascading == bool(threshold and 7 * 16 * blocks >= threshold)
