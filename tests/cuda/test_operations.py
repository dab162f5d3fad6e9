"""Each operation of the CUDA pass against the reference pass. Values are exact in both narrow types."""

import numpy as np
import pytest
import torch
from caches import allocate, in_both_groups
from narrow_weights import random_weights

from lorakit.backends.cuda.backend import CudaBackend
from lorakit.backends.protocol import AttentionStyle, CacheLayout, CacheShape, CacheSizes, LoraPair, Replacement, Update
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch, BatchSpan, blocks_for

SITE = 3


def random(*shape, seed=0, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).bfloat16().half().float()


@pytest.fixture
def compare(gpu, narrow):
    """Runs `operate(backend, ops, rows)` on both backends. A group is a span's rows, updates and other fields."""

    def run(backend, values, groups, operate, shape):
        spans, blocks = [], 0
        for count, blend, *fields in groups:
            terms = tuple((backend.pack_adapter(updates), weight) for updates, weight in blend)
            spans.append(
                BatchSpan(count, 0, tuple(range(blocks, blocks := blocks + blocks_for(count))), terms, **dict(*fields))
            )
        batch = Batch(tuple(range(len(values))), in_both_groups(spans), ())
        ops = backend.begin(batch, allocate(backend, shape, blocks))
        return ops.read(operate(backend, ops, ops.embed(backend.pack_matrix([values]), batch.token_ids, 0)))

    def both(width, groups, operate, shape=CacheShape(1, 1, 2)):  # noqa: B008
        values = random(sum(group[0] for group in groups), width)
        backends = CudaBackend(gpu, narrow), ReferenceBackend(torch.device("cpu"), torch.float32)
        got, expected = (run(backend, values, groups, operate, shape) for backend in backends)
        assert got.shape == expected.shape
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < 3 * torch.finfo(narrow).eps
        return got

    return both


def pair(rank, inputs, first, outputs, seed=1, scale=0.7):
    down, up = random(rank, inputs, seed=seed, scale=inputs**-0.5), random(outputs, rank, seed=seed, scale=rank**-0.5)
    return LoraPair(down, up, first, scale)


def alone(**parts):
    return [({SITE: Update(**parts)}, 1.0)]


def project(outputs):
    def operate(backend, ops, rows):
        inputs = rows.values.shape[1]
        matrix = backend.pack_matrix([random(outputs, inputs, seed=8, scale=inputs**-0.5)], random(outputs, seed=9))
        return ops.linear(rows, matrix, SITE)

    return operate


@pytest.mark.parametrize(("inputs", "outputs"), [(72, 120), (530, 263)])
def test_each_row_gets_its_own_adapter_at_its_own_rank(compare, inputs, outputs):
    third = outputs // 3
    side_by_side = [pair(rank, inputs, index * third, third, rank) for index, rank in enumerate((5, 16, 51))]
    groups = [
        (2, []),
        (17, alone(pairs=[pair(16, inputs, 0, outputs)])),
        (1, alone(pairs=side_by_side)),
        (1, [({1: Update(pairs=[pair(4, inputs, 0, outputs)])}, 1.0)]),  # its directory ends before the site
        (1, [({7: Update(pairs=[pair(4, inputs, 0, outputs)])}, 1.0)]),
        (1, [({}, 1.0)]),
        (3, alone(pairs=[pair(1, inputs, outputs - 1, 1, scale=9.0)])),
    ]
    compare(inputs, groups, project(outputs))


def test_blends_gains_and_shifts_run_in_the_kernels(compare):
    first, second = ({SITE: Update(pairs=[pair(rank, 40, 3, 140, rank)])} for rank in (3, 20))
    gain_and_shift = 1 + random(131, scale=0.3), random(131, seed=1)
    groups = [
        (2, [(first, 0.5), (second, -2.0)]),
        (1, alone(pairs=[pair(4, 40, 100, 50)], gain_and_shift=gain_and_shift)),
        (1, alone(gain_and_shift=gain_and_shift)),
    ]
    compare(40, groups, project(150))


def test_a_row_of_nan_stays_in_its_row(gpu, narrow):
    backend, values = CudaBackend(gpu, narrow), random(3, 40)
    values[1] = torch.nan
    terms = ((backend.pack_adapter({SITE: Update(pairs=[pair(3, 40, 0, 20)])}), 1.0),)
    batch = Batch((0, 1, 2), (BatchSpan(3, 0, (0,), terms),), ())
    ops = backend.begin(batch, backend.allocate_cache(CacheLayout(CacheShape(1, 1, 2)), CacheSizes(1)))
    got = ops.read(project(20)(backend, ops, ops.embed(backend.pack_matrix([values]), batch.token_ids, 0)))
    assert np.isnan(got).any(1).tolist() == [False, True, False]


def test_rare_kinds_run_beside_plain_ones(compare):
    replacement = Replacement(torch.tensor([2, 29]), random(2, 40, seed=4, scale=0.2), random(2, seed=5))
    table = Update(
        Replacement(torch.tensor([1]), random(1, 40, seed=6)), [LoraPair(random(6, 2), random(40, 2), 0, 0.5)]
    )
    rare = {0: table, 1: Update(norm=random(40, seed=7)), SITE: Update(replacement, [pair(2, 40, 1, 9)])}

    def operate(backend, ops, rows):
        rows = ops.add_norm(rows, None, 1.0, backend.pack_norm(random(40, seed=3), 1e-5), 1)
        return project(30)(backend, ops, ops.select(rows, [1, 2, 4, 5]))

    compare(40, [(3, [(rare, 1.0)]), (2, alone(pairs=[pair(4, 40, 0, 30)])), (1, [])], operate)


@pytest.mark.parametrize("has_saved_rows", [False, True])
def test_adapters_on_a_quantised_matrix_read_the_inputs_in_the_models_order(compare, has_saved_rows):
    parts = [random_weights("ordered4", 20, 40, 16), random_weights("codebook", 10, 40, 8)]
    saved = Replacement(torch.tensor([2, 29]), random(2, 40, seed=4), None) if has_saved_rows else None
    groups = [(2, alone(replacement=saved, pairs=[pair(4, 40, 3, 25, scale=5.0)])), (1, [])]
    compare(40, groups, lambda backend, ops, rows: ops.linear(rows, backend.pack_narrow(parts), SITE))


def test_selected_rows_keep_their_adapters(compare):
    groups = [(5, alone(pairs=[pair(4, 40, 0, 30)])), (2, []), (3, alone(pairs=[pair(7, 40, 0, 30, seed=2)]))]
    compare(40, groups, lambda backend, ops, rows: project(30)(backend, ops, ops.select(rows, [4, 6, 7, 9])))


def test_selecting_every_row_gives_a_copy_too(compare):
    def operate(backend, ops, rows):
        ops.rescale(ops.select(rows, range(3)), 2.0, 0.0)
        return rows

    compare(8, [(3, [])], operate)


@pytest.mark.parametrize("width", [1, 72, 2100])
def test_add_norm(compare, width):
    def operate(backend, ops, hidden):
        norm, update = (
            backend.pack_norm(1 + random(width, seed=1, scale=0.2), 0.1),
            project(width)(backend, ops, hidden),
        )
        ops.add_norm(hidden, update, 0.25, norm, 1)
        return ops.add_norm(hidden, None, 1.0, norm, 1)

    compare(width, [(3, [])], operate)


def test_head_norms_and_the_soft_cap(compare):
    def operate(backend, ops, rows):
        rows = project(84)(backend, ops, rows)
        ops.normalize(rows, backend.pack_norm(1 + random(12, scale=0.5), 1e-5), 1, 2, 3)
        ops.rescale(rows, 1.5, 2.0)
        return rows

    compare(20, [(50, [])], operate)


@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_gated_activation(compare, name):
    compare(202, [(23, [])], lambda backend, ops, rows: ops.gated_activation(rows, backend.pack_activation(name)))


@pytest.mark.parametrize(("head_size", "pairs", "sections"), [(64, 32, ()), (80, 16, ()), (96, 48, (8, 20, 20))])
def test_rope_and_the_write_to_the_cache(compare, head_size, pairs, sections):
    frequencies = 1 / 50 ** (torch.arange(pairs) / pairs)
    style = AttentionStyle(frequencies, frequencies / 3, 1.1, head_size**-0.5, sections=sections)
    rotary = tuple(np.random.default_rng(0).integers(0, 40, 15).tolist()) if sections else ()

    def operate(backend, ops, rows):
        return ops.attention(project(10 * head_size)(backend, ops, rows), 1, backend.pack_attention(style))

    compare(
        16, [(18, []), (3, [], {"long_rope": True}), (5, [], {"rotary": rotary})], operate, CacheShape(2, 2, head_size)
    )


def style_of(pairs, scale, **fields):
    frequencies = 1 / 50 ** (torch.arange(pairs) / pairs)
    return AttentionStyle(frequencies, frequencies, 1.0, scale, **fields)


@pytest.mark.parametrize("window", [0, 5])
def test_sinks_and_growing_queries(compare, window):
    style = style_of(32, 0.1, window=window, query_growth=0.3, growth_length=4)

    def operate(backend, ops, rows):
        sinks = backend.pack_sinks(2 + random(4))
        return ops.attention(project(8 * 64)(backend, ops, rows), 0, backend.pack_attention(style), sinks)

    compare(16, [(18, []), (1, [])], operate, CacheShape(1, 2, 64))


@pytest.mark.parametrize("indices", [range(21), (4, 17, 20)])
@pytest.mark.parametrize(("head_size", "window"), [(256, 7), (512, 0)])
def test_a_layer_reads_the_keys_of_another(compare, indices, head_size, window):
    def operate(backend, ops, rows):
        style = backend.pack_attention(style_of(64, 0.03, window=window))
        projected = project(10 * head_size)(backend, ops, rows)
        ops.attention(projected, 1, style)
        queries = ops.select(ops.columns(projected, [(head_size, 8 * head_size)]), indices)
        return ops.shared_attention(queries, indices, 1, style)

    compare(16, [(18, []), (3, [])], operate, CacheShape(2, 1, head_size))


@pytest.mark.parametrize("window", [0, 5])
def test_the_rows_of_an_image_see_each_other(compare, window):
    style = style_of(16, 0.1, window=window, looks_ahead=True, sections=(6, 5, 5), interleaved=True)
    image = {"bidirectional": True, "rotary": tuple(np.random.default_rng(0).integers(0, 40, 57).tolist())}

    def operate(backend, ops, rows):
        return ops.attention(project(8 * 48)(backend, ops, rows), 0, backend.pack_attention(style), None)

    compare(16, [(3, []), (19, [], image), (2, [])], operate, CacheShape(1, 2, 48))


def test_gates_and_sums(compare):
    def operate(backend, ops, rows):
        projected = project(44)(backend, ops, rows)
        gated = ops.columns(projected, [(0, 10), (14, 30)])
        ops.gate(gated, ops.columns(projected, [(10, 4)]), backend.pack_activation("sigmoid"))
        ops.add(rows, gated, 1.5)
        return rows

    compare(40, [(3, [])], operate)
