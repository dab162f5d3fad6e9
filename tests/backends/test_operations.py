"""Each compiled operation against the reference backend, at every level that this machine has.

Inputs and weights are exact in bfloat16, so that the float32 reference is the right answer for both types.
"""

import numpy as np
import pytest
import torch
from caches import allocate, in_both_groups

from lorakit.backends.protocol import AttentionStyle, CacheShape, LoraPair, Replacement, Update
from lorakit.base.batch import BLOCK_TOKENS, NO_BLOCK, Batch, BatchSpan, ImageView, blocks_for


def random(*shape, seed=0, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).bfloat16().float()


def start(backend, values, spans=None, cache=None):
    """A pass, and `values` as its rows."""
    spans = spans or [BatchSpan(len(values), 0, (0,) * blocks_for(len(values)))]
    batch = Batch(tuple(range(len(values))), in_both_groups(spans), ())
    ops = backend.begin(batch, cache or allocate(backend, CacheShape(1, 1, 2), 1))
    return ops, ops.embed(backend.pack_matrix([values]), batch.token_ids, 9)


def assert_close(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


def test_block_size_is_the_cores(compiled):
    assert compiled.BLOCK_TOKENS == BLOCK_TOKENS


@pytest.mark.parametrize("width", [1, 2, 17, 64])
def test_embed_and_select_are_exact(cpu, width):
    table = random(37, width)
    ops, rows = start(cpu, table)
    assert np.array_equal(ops.read(rows), table.numpy())
    assert np.array_equal(ops.read(ops.select(rows, [36, 0, 0, 17])), table[[36, 0, 0, 17]].numpy())
    assert ops.read(ops.select(rows, [])).shape == (0, width)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 17), (64, 64), (101, 215), (2900, 83)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear(cpu, reference, inputs, outputs, with_bias):
    def run(backend, count):
        ops, rows = start(backend, random(count, inputs))
        parts = random(outputs, inputs, seed=1).split(40)
        bias = random(outputs, seed=2) if with_bias else None
        return ops.read(ops.linear(rows, backend.pack_matrix(parts, bias), 0))

    for count in (1, 2, 3, 4, 5, 6, 7, 13, 16, 53):
        assert_close(run(cpu, count), run(reference, count))


def test_a_deep_product_has_the_same_bits_for_any_number_of_rows(cpu):
    """Deep enough for several slabs, and with rows enough for every way through them."""
    values, weights = random(277, 4097), random(117, 4097, seed=1)
    matrix = cpu.pack_matrix([weights])
    whole = cpu.project(values, matrix, (), 0).numpy()
    assert_close(whole, (values.double() @ cpu.unpack_matrix(matrix, 0, 117).double().T).numpy())
    for count in (1, 2, 6, 7, 36, 37, 61):
        assert np.array_equal(cpu.project(values[-count:], matrix, (), 0).numpy(), whole[-count:])


def lora_product(backend, values, groups):
    """`groups` has a row count and a rank for each span. Rank 0 is the base."""
    spans = []
    for count, rank in groups:
        pairs = [
            LoraPair(random(rank, 45, seed=first), random(width, rank, seed=rank), first, scale)
            for first, width, scale in [(0, 21, 0.5), (21, 7, -2.0), (35, 90, 0.25)]
        ]
        terms = () if not rank else ((backend.pack_adapter({3: Update(pairs=pairs), 4: Update(pairs=pairs[:1])}), 1.0),)
        spans.append(BatchSpan(count, 0, (0,) * blocks_for(count), terms))
    ops, rows = start(backend, values, spans)
    rows = ops.select(rows, range(len(values)))  # which must carry each row's adapter along
    return ops.read(ops.linear(rows, backend.pack_matrix([random(125, 45, seed=9)]), 3))


def test_linear_gives_each_row_its_own_lora(cpu, reference):
    groups = [(1, 1), (3, 0), (14, 5), (2, 16), (1, 0), (7, 33)]
    got, expected = (lora_product(backend, random(28, 45), groups) for backend in (cpu, reference))
    assert_close(got, expected)


def test_a_row_has_the_same_bits_in_any_batch(cpu):
    values = random(40, 45)
    whole = lora_product(cpu, values, [(40, 5)])
    for count in range(1, 15):
        mixed = lora_product(cpu, values[: count + 2], [(2, 16), (count, 5)])
        assert np.array_equal(mixed[2:], whole[2 : count + 2])


@pytest.mark.parametrize("width", [1, 7, 16, 577])
def test_add_norm(cpu, reference, width):
    def run(backend):
        ops, hidden = start(backend, random(19, width))
        update = ops.embed(backend.pack_matrix([random(19, width, seed=1)]), range(19), 9)
        norm = backend.pack_norm(random(width, seed=2), 0.01)
        results = ops.add_norm(hidden, None, 1.0, norm, 0), ops.add_norm(hidden, update, 0.3, norm, 0), hidden
        return [ops.read(rows) for rows in results]

    for got, expected in zip(run(cpu), run(reference), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("width", [1, 9, 101])
@pytest.mark.parametrize("scale", [1, 10, 1000])
@pytest.mark.parametrize(("name", "slack"), [("silu", 1e-15), ("gelu_tanh", 1e-6)])
def test_gated_activation(cpu, reference, width, scale, name, slack):
    def run(backend):
        ops, rows = start(backend, random(19, 2 * width, scale=scale))
        return ops.read(ops.gated_activation(rows, backend.pack_activation(name)))

    # torch computes GELU from 1 + tanh, which cancels for a negative gate.
    np.testing.assert_allclose(run(cpu), run(reference), rtol=2e-6, atol=slack * scale)


def attention_error(cpu):
    """In int16, queries, keys, values and weights are each rounded to about 2^-15 of their length."""
    return 1e-5 if cpu.dtype == torch.float32 else 2**-11


def pack_style(backend, size, style):
    turned, window, cap = style
    frequencies = 1 / 100 ** torch.linspace(0, 1, int(size * turned) // 2)
    return backend.pack_attention(AttentionStyle(frequencies * 3, frequencies, 1.1, size**-0.5, window, cap))


def attend(backend, values, chunks, heads, kv_heads, size, style, poisoned=False, forgets=False):
    """Feeds one sequence in chunks, through scattered blocks of the second layer."""
    blocks = tuple(reversed(range(1, 2 * blocks_for(len(values)), 2)))
    cache = allocate(backend, CacheShape(2, kv_heads, size), max(blocks) + 1)
    packed = pack_style(backend, size, style)

    def feed(part, position):
        neighbour = random(3, (heads + 2 * kv_heads) * size, seed=5)
        gone = max(0, position + 1 - style[1]) // BLOCK_TOKENS if forgets else 0
        kept = (NO_BLOCK,) * gone + blocks[gone:]
        spans = [BatchSpan(3, 0, (0,)), BatchSpan(len(part), position, blocks, long_rope=True, window_blocks=kept)]
        ops, rows = start(backend, torch.cat([neighbour, part]), spans, cache)
        return ops.read(ops.attention(rows, 1, packed))[3:].copy()

    if poisoned:
        feed(torch.full((len(blocks) * BLOCK_TOKENS, values.shape[1]), torch.nan), 0)
    return np.concatenate([feed(part, sum(chunks[:index])) for index, part in enumerate(values.split(chunks))])


# The share of a head that RoPE turns, the window and the cap.
STYLES = [(1, 0, 0.0), (0.5, 21, 2.0), (0, 1, 0.0), (1, 16, 0.0)]
HEADS = [(1, 1, 2), (6, 2, 12), (9, 3, 64), (7, 1, 80), (2, 2, 256), (29, 1, 18)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), HEADS)
def test_attention(cpu, reference, heads, kv_heads, size, style):
    values = random(183, (heads + 2 * kv_heads) * size)
    got, expected = (
        attend(each, values, [33, 1, 14, 1, 134], heads, kv_heads, size, style) for each in (cpu, reference)
    )
    assert_close(got, expected, attention_error(cpu))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), HEADS)
def test_attention_has_the_same_bits_however_it_is_chunked_and_whatever_the_blocks_held(
    cpu, heads, kv_heads, size, style
):
    values = random(150, (heads + 2 * kv_heads) * size)
    whole = attend(cpu, values, [150], heads, kv_heads, size, style)
    for chunks in ([55] + [1] * 40 + [55], [15, 2, 31, 22, 80]):
        assert np.array_equal(attend(cpu, values, chunks, heads, kv_heads, size, style, poisoned=True), whole)


@pytest.mark.parametrize("window", [1, 16, 21, 70])
def test_blocks_that_left_the_window_change_no_bit(cpu, reference, window):
    arguments = random(183, 120), [55, 40] + [1] * 20 + [68], 6, 2, 12, (1, window, 0.0)
    for backend in (cpu, reference):
        assert np.array_equal(attend(backend, *arguments, poisoned=True, forgets=True), attend(backend, *arguments))


@pytest.mark.parametrize("style", [(1, 0, 0.0), (0.5, 0, 2.0), (1, 21, 0.0)])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(8, 8, 12), (9, 3, 64), (14, 2, 80)])
def test_sequences_that_share_a_prefix_get_the_bits_that_each_gets_alone(cpu, heads, kv_heads, size, style):
    backend, width = type(cpu)(cpu.dtype, cpu.level, threads=1), (heads + 2 * kv_heads) * size
    cache, packed = allocate(backend, CacheShape(1, kv_heads, size), 30), pack_style(backend, size, style)

    def feed(spans, values):
        ops, rows = start(backend, values, spans, cache)
        return ops.read(ops.attention(rows, 0, packed)).copy()

    feed([BatchSpan(480, 0, tuple(range(30)))], random(480, width))
    spans = [
        BatchSpan(1, 80, (0, 1, 2, 3, 4, 10)),
        BatchSpan(1, 40, (20, 21, 22)),
        BatchSpan(2, 127, (0, 1, 2, 3, 4, 11, 12, 13, 14)),
        BatchSpan(1, 17, (0, 15)),
        BatchSpan(3, 50, (0, 1, 2, 16)),
        BatchSpan(1, 33, (20, 21, 23)),
        BatchSpan(1, 95, (0, 1, 2, 3, 4, 17)),
    ]
    parts = [random(span.rows, width, seed=seed) for seed, span in enumerate(spans)]
    alone = [feed([span], part) for span, part in zip(spans, parts, strict=True)]
    assert np.array_equal(feed(spans, torch.cat(parts)), np.concatenate(alone))


def test_the_thread_count_changes_no_bit(cpu):
    single = type(cpu)(cpu.dtype, cpu.level, threads=1)
    values = random(200, 45)
    assert np.array_equal(lora_product(cpu, values, [(200, 33)]), lora_product(single, values, [(200, 33)]))


def test_a_result_is_not_overwritten_by_later_passes(cpu):
    ops, rows = start(cpu, random(5, 9))
    first = ops.read(rows)
    del ops, rows
    for seed in (1, 2):
        ops, rows = start(cpu, random(5, 9, seed=seed))
        ops.read(rows)
    assert np.array_equal(first, random(5, 9).numpy())


def test_work_that_starts_while_more_is_queued_gives_the_same_bits(cpu):
    matrix = cpu.pack_matrix([random(70, 70, seed=1, scale=0.1)])

    def chain(ops, rows):
        for _ in range(50):
            rows = ops.linear(rows, matrix, 0)
        return rows

    ops, rows = start(cpu, random(9, 70))
    expected = ops.read(chain(ops, rows))
    ops, rows = start(cpu, random(9, 70))
    with pytest.raises(ZeroDivisionError):
        ops.compute(lambda: (chain(ops, rows), 1 / 0))
    with pytest.raises(ValueError, match="cannot be read while"):
        ops.compute(lambda: ops.read(chain(ops, rows)))
    assert np.array_equal(ops.read(ops.compute(lambda: chain(ops, rows))), expected)


def test_unpacking_gives_the_rows_back(cpu):
    matrix = random(37, 21)
    assert torch.equal(cpu.unpack_matrix(cpu.pack_matrix([matrix]), 5, 30), matrix[5:35])


@pytest.mark.parametrize(("scale", "cap"), [(0.3, 0.0), (1.0, 2.0), (50.0, 30.0)])
def test_rescale(cpu, reference, scale, cap):
    def run(backend):
        ops, rows = start(backend, random(19, 21))
        ops.rescale(rows, scale, cap)
        return ops.read(rows)

    assert_close(run(cpu), run(reference))


def test_every_kind_of_update_stays_with_its_rows(cpu, reference):
    def run(backend):
        def pair(down, up):
            return LoraPair(random(*down, seed=1), random(*up, seed=2), 0, 0.25)

        def affine(size):
            return random(size, seed=3), random(size, seed=4)

        indices = torch.tensor([1, 17, 30, 31])
        table = Update(Replacement(indices, random(4, 21, seed=5)), [pair((32, 3), (21, 3))], affine(21))
        head = Update(Replacement(indices, random(4, 21, seed=6), random(4)), [pair((3, 21), (32, 3))], affine(32))
        full = backend.pack_adapter({0: table, 1: Update(norm=random(7, seed=7)), 2: head})
        plain = backend.pack_adapter(
            {0: Update(pairs=[pair((30, 2), (21, 2))]), 2: Update(pairs=[pair((5, 21), (30, 5))])}
        )
        terms = [(), ((full, 1.0),), ((plain, 0.5), (plain, -2.0))]
        batch = Batch(
            (1, 17, 29, 1, 31, 2, 1, 17, 0), in_both_groups(BatchSpan(3, 0, (0,), each) for each in terms), ()
        )
        ops = backend.begin(batch, allocate(backend, CacheShape(1, 1, 2), 1))
        rows = ops.embed(backend.pack_matrix([random(30, 21)]), batch.token_ids, 0)
        ops.normalize(rows, backend.pack_norm(random(7, seed=8), 0.01), 1, 1, 2)
        logits = ops.read(ops.linear(rows, backend.pack_matrix([random(30, 21, seed=9)], random(30)), 2))
        return ops.read(rows), logits[:, :30], logits[3:6]

    for got, expected in zip(run(cpu), run(reference), strict=True):
        assert_close(got, expected)


def test_rows_are_overwritten_and_scaled(cpu):
    values = random(20, 19)
    values[3] = torch.nan
    ops, rows = start(cpu, values)
    ops.overwrite(rows, 17, others := random(2, 19, seed=1))
    ops.scale_rows(rows, factors := [2.0, -1.0, 0.5, 0.0] * 5)
    values[17:19] = others
    assert np.array_equal(ops.read(rows), (values.nan_to_num() * torch.tensor(factors)[:, None]).numpy())


def cross_attend(backend, image, views, scale=0.3):
    """Six heads over two, in the second layer. `views` has a row count and a range of the image for each span."""
    memory = backend.pack_image_memory(CacheShape(2, 2, 12), len(image), [random(*image.shape, seed=1), image])
    spans = [BatchSpan(count, 0, (0, 0), image=view and ImageView(memory, *view)) for count, view in views]
    ops, rows = start(backend, random(sum(count for count, _ in views), 72), spans)
    return ops.read(ops.cross_attention(rows, 1, scale))


def test_cross_attention(cpu, reference):
    def run(backend, image):
        views = [(19, (0, 70)), (2, None), (1, (37, 38)), (9, (18, 51))]
        return np.delete(cross_attend(backend, image, views), [19, 20], axis=0)

    image = random(70, 48, seed=2)
    assert_close(run(cpu, image), run(reference, image), attention_error(cpu))


@pytest.mark.parametrize(("first", "end"), [(37, 38), (18, 51), (17, 50), (0, 69)])
def test_cross_attention_sees_only_its_view(cpu, first, end):
    image, other = random(70, 48, seed=2), random(70, 48, seed=3, scale=1000)
    other[first:end] = image[first:end]
    views = [(9, (first, end))]
    assert np.array_equal(cross_attend(cpu, other, views), cross_attend(cpu, image, views))


def test_each_section_turns_by_its_own_position(cpu, reference):
    def run(backend, rotary):
        frequencies = random(6, seed=1)
        style = backend.pack_attention(AttentionStyle(frequencies, frequencies, 1.0, 0.3, sections=(1, 2, 3)))
        span, cache = BatchSpan(5, 0, (0,), rotary=rotary), allocate(backend, CacheShape(1, 1, 12), 1)
        ops, rows = start(backend, random(5, 48), [span], cache)
        return ops.read(ops.attention(rows, 0, style))

    rotary = (0, 0, 0, 1, 1, 1, 1, 1, 2, 1, 2, 1, 9, 9, 9)
    assert_close(run(cpu, rotary), run(reference, rotary), attention_error(cpu))
    assert np.abs(run(cpu, rotary) - run(cpu, ())).max() > 0.1
