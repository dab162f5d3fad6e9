"""What some families add to attention. Every backend is held to a formula that knows no cache."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from caches import allocate, in_both_groups

from lorakit.backends.protocol import AttentionStyle, CacheShape
from lorakit.backends.torch.batched import BatchedPass
from lorakit.base.batch import Batch, BatchSpan

HEADS, KV_HEADS, TOKENS = 4, 2, 150
IMAGE = range(70, 110)
BLOCKS = tuple(reversed(range(10)))
# Each is a batch, as the edges of its spans. No step ends inside the image.
WHOLE = [(0, 70, 110, 150)]
CHUNKED = [(0, 33), (33, 34), (34, 70, 110, 111), (111, 150)]
SINKS = torch.tensor([2.0, -1.0, 0.5, 200.0])
KINDS = {
    "sinks": {"window": 21},
    "image": {"looks_ahead": True},
    "image longer than the window": {"looks_ahead": True, "window": 21},
    "growing queries": {"query_growth": 0.5, "growth_length": 40},
    "heads of 512": {},
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def begin(backend, values, spans, cache, kind=None):
    batch = Batch(tuple(range(len(values))), in_both_groups(spans), ())
    ops = kind(batch, cache) if kind else backend.begin(batch, cache)
    return ops, ops.embed(backend.pack_matrix([values]), batch.token_ids, 0)


def by_formula(values, style, sinks, size):
    queries, keys, mixed = values.double().unflatten(1, (-1, size)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    keys, mixed = (each.repeat_interleave(HEADS // KV_HEADS, dim=1) for each in (keys, mixed))
    positions = torch.arange(TOKENS)
    queries = queries * (1 + style.query_growth * torch.log(1 + positions // style.growth_length))[:, None, None]
    distances = positions[:, None] - positions
    in_image = torch.isin(positions, torch.tensor(IMAGE)) & style.looks_ahead
    visible = ((distances >= 0) | (in_image[:, None] & in_image)) & (distances < (style.window or TOKENS))
    scores = (torch.einsum("qhd,khd->hqk", queries, keys) * style.scale).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, TOKENS, 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :TOKENS], mixed).flatten(1).numpy()


def in_steps(backend, values, style, sinks, size, steps, kind=None):
    cache, packed = allocate(backend, CacheShape(1, KV_HEADS, size), 10), backend.pack_attention(style)
    results = []
    for edges in steps:
        spans = [
            BatchSpan(stop - start, start, BLOCKS, bidirectional=start in IMAGE) for start, stop in pairwise(edges)
        ]
        ops, rows = begin(backend, values[edges[0] : edges[-1]], spans, cache, kind)
        rows = ops.attention(rows, 0, packed, None if sinks is None else backend.pack_sinks(sinks))
        results.append(ops.read(rows).copy())
    return np.concatenate(results)


def case(name):
    size = 512 if name == "heads of 512" else 12
    style = AttentionStyle(torch.empty(0), torch.empty(0), 1.0, size**-0.5, **KINDS[name])
    return random(TOKENS, (HEADS + 2 * KV_HEADS) * size), style, SINKS if name == "sinks" else None, size


def assert_close(got, expected, backend):
    tolerance = 1e-5 if backend.dtype == torch.float32 else 2**-11
    assert got.shape == expected.shape
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("name", KINDS)
def test_the_core_follows_the_formula_with_the_same_bits_in_any_steps(cpu, name):
    whole = in_steps(cpu, *case(name), WHOLE)
    assert_close(whole, by_formula(*case(name)), cpu)
    assert np.array_equal(in_steps(cpu, *case(name), CHUNKED), whole)


@pytest.mark.parametrize("kind", [None, BatchedPass])
@pytest.mark.parametrize("name", KINDS)
def test_torch_follows_the_formula(reference, name, kind):
    assert_close(in_steps(reference, *case(name), CHUNKED, kind), by_formula(*case(name)), reference)


@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("indices", [[], [149], [3, 4, 5, 69, 70, 71, 149, 0, 4], list(range(TOKENS))])
def test_shared_attention_gives_the_bits_of_the_layer_that_it_reads(cpu, reference, window, indices):
    values, style, _, size = case("image")
    frequencies = random(4)
    style = replace(style, frequencies=frequencies, long_frequencies=frequencies, window=window)
    spans = [BatchSpan(70, 0, BLOCKS), BatchSpan(40, 70, BLOCKS, bidirectional=True), BatchSpan(40, 110, BLOCKS)]
    for backend in (cpu, reference):
        ops, rows = begin(backend, values, spans, allocate(backend, CacheShape(2, KV_HEADS, size), 10))
        packed = backend.pack_attention(style)
        expected = ops.read(ops.attention(rows, 1, packed))[indices]
        queries = ops.select(ops.columns(rows, [(0, HEADS * size)]), indices)
        assert np.array_equal(ops.read(ops.shared_attention(queries, indices, 1, packed)), expected)


def test_interleaved_positions_take_turns(cpu, reference):
    frequencies = random(6, seed=1)
    style = AttentionStyle(frequencies, frequencies, 1.0, 0.3, sections=(3, 2, 1), interleaved=True)
    assert style.axes == [0, 1, 2, 0, 1, 0]

    def run(backend, style):
        span = BatchSpan(4, 0, (0,), rotary=(0, 0, 0, 1, 1, 2, 1, 2, 1, 9, 9, 9))
        ops, rows = begin(backend, random(4, 48), [span], allocate(backend, CacheShape(1, 1, 12), 1))
        return ops.read(ops.attention(rows, 0, backend.pack_attention(style)))

    assert_close(run(cpu, style), run(reference, style), cpu)
    assert np.abs(run(cpu, style) - run(cpu, replace(style, interleaved=False))).max() > 0.05


@pytest.mark.parametrize(("name", "gates"), [("sigmoid", 38), ("sigmoid", 2), ("gelu_tanh", 38)])
def test_columns_are_copied_gated_and_added(cpu, reference, name, gates):
    values = 4 * random(19, 64)
    activated = torch.sigmoid(values) if name == "sigmoid" else torch.nn.functional.gelu(values, approximate="tanh")
    chosen = torch.cat([values[:, 40:61], values[:, 30:47]], dim=1)
    expected = chosen * activated[:, :gates].repeat_interleave(38 // gates, dim=1) - 0.5 * values[:, 1:39]
    for backend in (cpu, reference):
        ops, source = begin(backend, values, [BatchSpan(19, 0, (0, 0))], allocate(backend, CacheShape(1, 1, 2), 1))
        rows = ops.columns(source, [(40, 21), (30, 17)])
        ops.gate(rows, ops.columns(source, [(0, gates)]), backend.pack_activation(name))
        ops.add(rows, ops.columns(source, [(1, 38)]), -0.5)
        assert_close(ops.read(rows), expected.numpy(), reference)
