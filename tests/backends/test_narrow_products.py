"""The compiled backend on quantised matrices, at every level: exactly in float32, and otherwise in int16."""

from dataclasses import replace

import pytest
import torch
from narrow_weights import KINDS, random_weights

from lorakit.backends.narrow import AffineWeights, Float8Weights, join_nibbles
from lorakit.backends.protocol import LoraPair, Update

# In int16, of an output, as a share of the L2 norm of its terms. The 12-bit weights get 4e-3.
TOLERANCE = 2e-3
ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 13)
# Outputs, inputs and the size of a group. Groups of the last three do not suit int16.
SHAPES = [
    (1, 1, 1),
    (17, 31, 31),
    (83, 576, 64),
    (33, 700, 32),
    (20, 385, 128),
    (16, 480, 96),
    (18, 1100, 512),
    (150, 531, 531),
    (35, 75, 16),
    (5, 300, 7),
    (3, 9, 1),
]

each_kind = pytest.mark.parametrize("kind", KINDS)
in_integers = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["int16"])
in_floats = pytest.mark.parametrize("dtype", [torch.float32], ids=["float32"])


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def multiply(cpu, values, matrix):
    return cpu.project(values, matrix, (), 0)


def widened(weights):
    return weights.rows(0, weights.outputs)


def assert_near_exact(cpu, values, weights):
    """The product, both for rows that share a slab and for one that streams, and the rows read back."""
    matrix = cpu.pack_narrow([weights])
    wide = widened(weights).double()
    got = multiply(cpu, values, matrix)
    norms = (values.double().square() @ wide.square().T).sqrt()
    assert ((got - values.double() @ wide.T).abs() <= TOLERANCE * norms).all()
    assert torch.equal(multiply(cpu, values[:1], matrix), got[:1])
    errors = cpu.unpack_matrix(matrix, 0, weights.outputs) - wide
    assert (errors.norm(dim=1) <= TOLERANCE / 4 * wide.norm(dim=1)).all()


@in_floats
@each_kind
def test_float32_has_the_bits_of_the_wide_matrix(cpu, kind):
    for outputs, inputs, group_size in [*SHAPES, (70, 4200, 64)]:
        weights = random_weights(kind, outputs, inputs, group_size)
        bias = random(outputs)
        matrix = cpu.pack_narrow([weights], bias)
        wide = widened(weights)
        assert torch.equal(cpu.unpack_matrix(matrix, 0, outputs), wide)
        # The additions are in the stored order.
        order = weights.order if kind.startswith("ordered") else slice(None)
        values = random(9, inputs)
        expected = multiply(cpu, values[:, order], cpu.pack_matrix([wide[:, order]], bias))
        assert torch.equal(multiply(cpu, values, matrix), expected)
        assert torch.equal(multiply(cpu, values[:1], matrix), expected[:1])


@pytest.mark.parametrize("rounded_to", [torch.bfloat16, torch.float16])
def test_weights_are_rounded_as_their_library_rounds_them(cpu, rounded_to):
    for kind in ("affine4", "affine8", "float8"):
        weights = random_weights(kind, 48, 64, 32)
        # From under float16's subnormal numbers to over its largest.
        sizes = 2.0 ** torch.arange(-28, 20)[:, None]
        weights = replace(weights, scales=(weights.scales * sizes).bfloat16().float(), rounded_to=rounded_to)
        matrix = cpu.pack_narrow([weights])
        wide = widened(weights)
        assert torch.equal(cpu.unpack_matrix(matrix, 0, 48), wide)
        got = multiply(cpu, torch.eye(64), matrix).T
        is_finite = wide.isfinite().all(1)
        assert torch.equal(got[is_finite], wide[is_finite])
        assert not got[~is_finite].isfinite().all(1).any()


@in_integers
@each_kind
def test_int16_is_near_and_has_the_same_bits_in_any_batch(cpu, kind):
    for outputs, inputs, group_size in SHAPES:
        weights = random_weights(kind, outputs, inputs, group_size)
        values = random(19, inputs)
        assert_near_exact(cpu, values, weights)
        matrix = cpu.pack_narrow([weights], random(outputs))
        whole = multiply(cpu, values, matrix)
        for count in ROW_COUNTS:
            assert torch.equal(multiply(cpu, values[-count:], matrix), whole[-count:])


def test_a_stack_of_every_kind_with_an_adapter_and_any_threads(cpu):
    narrow = [random_weights(kind, 9 + 7 * seed, 320, 64, seed) for seed, kind in enumerate(KINDS)]
    # Neighbours that are alike, and neighbours that differ in one thing.
    narrow += [narrow[0], replace(narrow[0], codes=narrow[0].codes.flip(0)), random_weights("codebook", 70, 320, 64, 9)]
    narrow += [narrow[3], random_weights("ordered4", 3, 320, 64), narrow[1], random_weights("affine4", 5, 320, 32)]
    whole = random(21, 320, seed=1).bfloat16()
    wide = torch.cat([widened(narrow[0]), whole.float(), *map(widened, narrow[1:])])
    bias = random(len(wide), seed=2)
    matrix = cpu.pack_narrow([narrow[0], whole, *narrow[1:]], bias)
    assert (cpu.unpack_matrix(matrix, 3, len(wide) - 3) - wide[3:]).abs().max() <= 2e-3

    pair = LoraPair(random(5, 320, seed=3).bfloat16(), random(len(wide), 5, seed=4).bfloat16(), 0, 0.25)
    terms = ((cpu.pack_adapter({0: Update(pairs=[pair])}), 1.0),)
    values = random(277, 320)
    got = cpu.project(values, matrix, terms, 0)
    expected = values @ (wide + 0.25 * pair.up.float() @ pair.down.float()).T + bias
    assert (got - expected).abs().max() <= 1e-3 * expected.abs().max()
    for threads, count in [(1, 277), (2, 100), (5, 1), (1, 3)]:
        other = type(cpu)(cpu.dtype, cpu.level, threads)
        assert torch.equal(other.project(values[-count:], matrix, terms, 0), got[-count:])


@each_kind
def test_it_stays_narrow(cpu, kind):
    weights = random_weights(kind, 256, 1024, 64)
    assert cpu.pack_narrow([weights]).nbytes <= 1.05 * weights.nbytes


@in_integers
@each_kind
def test_the_largest_sums_do_not_overflow(cpu, kind):
    """Cauchy-Schwarz is tight when the two sides are parallel, so each row of weights is also an input."""
    weights = random_weights(kind, 48, 256, 32)
    codes = weights.codes.clone()
    extremes = [0x7E, 0xFE] if kind == "float8" else [0, 255]
    codes[:16] = torch.tensor(extremes).repeat(8)[:, None]
    scales = weights.scales.clone()
    scales[:8] = 1
    scales[1::3] *= -1
    scales[40:, 1:] = 0
    weights = replace(weights, codes=codes, scales=scales)
    wide = widened(weights).double()
    got = multiply(cpu, wide.float(), cpu.pack_narrow([weights]))
    norms = wide.norm(dim=1)
    assert ((got - wide @ wide.T).abs() <= TOLERANCE / 4 * norms[:, None] * norms).all()


@in_integers
@each_kind
def test_sizes_whose_squares_leave_float32(cpu, kind):
    weights = random_weights(kind, 20, 320, 64)
    for input_size, weight_size in [(1e30, 1e-25), (1e-25, 1e30), (1e15, 1e15), (1e-12, 1e-12), (1, 0)]:
        assert_near_exact(cpu, random(9, 320) * input_size, replace(weights, scales=weights.scales * weight_size))


@in_integers
@pytest.mark.parametrize("kind", ["codebook", "affine4", "float8"])
def test_huge_inputs_with_tiny_scales_and_the_reverse(cpu, kind):
    weights = random_weights(kind, 40, 512, 64)
    factors = torch.tensor([1, 1e6, 1, 1e-6, 1, 1, 1e3, 1])
    values = random(9, 512) * factors.repeat_interleave(64)
    assert_near_exact(cpu, values, replace(weights, scales=weights.scales / factors))


@in_integers
def test_a_group_that_is_empty_in_all_rows_but_one(cpu):
    weights = random_weights("codebook", 600, 256, 64)
    weights.scales[:599, 1] = 0
    assert_near_exact(cpu, random(9, 256), weights)


@in_integers
def test_one_huge_weight_does_not_round_the_other_groups_away(cpu):
    codes = torch.randint(16, (200, 512), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    scales = torch.ones(200, 8)
    codes[150, 320:384] = 8
    codes[150, 330] = 15
    scales[150, 5] = 1e6
    zeros = torch.full((200, 8), 8, dtype=torch.uint8)
    weights = AffineWeights(inputs=512, bits=4, codes=join_nibbles(codes), scales=scales, zeros=zeros, group_size=64)
    values = random(9, 512)
    values[1:, 330] = 0
    assert_near_exact(cpu, values, weights)


def test_every_float8_code_under_a_scale_that_leaves_it_small(cpu):
    """Row r has the codes up to r, with both signs."""
    sizes = torch.arange(127).expand(127, -1).tril()
    codes = torch.cat([sizes, sizes + 128], dim=1).to(torch.uint8)
    weights = Float8Weights(inputs=254, codes=codes, scales=torch.ones(127, 1), group_size=254)
    matrix = cpu.pack_narrow([weights])
    wide = widened(weights)
    for got in (multiply(cpu, torch.eye(254), matrix).T, cpu.unpack_matrix(matrix, 0, 127)):
        assert ((got - wide).abs() <= 1e-4 * wide.norm(dim=1, keepdim=True)).all()


@each_kind
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_or_output_and_no_other(cpu, kind, poison):
    weights = random_weights(kind, 20, 320, 64)
    weights.scales[7, 2] = poison
    expected = torch.ones(9, 20, dtype=torch.bool)
    expected[:, 7] = False
    expected[1] = False
    if kind == "float8":
        weights.codes[11, 300] = 0xFF
        expected[:, 11] = False
    values = random(9, 320)
    values[1, 100] = poison
    matrix = cpu.pack_narrow([weights])
    for count in (2, 9):
        assert torch.equal(multiply(cpu, values[:count], matrix).isfinite(), expected[:count])


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("codebook", {"values": torch.zeros(15)}, "16 values"),
        ("codebook", {"values": torch.full((16,), torch.nan)}, "finite"),
        ("codebook", {"inputs": 66}, "codes do not match"),
        ("float8", {"group_size": 0}, "size of a group"),
        ("float8", {"group_size": 16}, "scales do not match"),
        ("float8", {"scales": torch.ones(3, 2)}, "scales do not match"),
        ("affine4", {"zeros": torch.zeros(4, 1, dtype=torch.uint8)}, "zero points do not match"),
        ("affine4", {"zeros": torch.full((4, 2), 16, dtype=torch.uint8)}, "not a code"),
        ("ordered8", {"order": torch.arange(63)}, "order does not match"),
        ("ordered8", {"order": torch.arange(64) + 1}, "each input once"),
        ("ordered8", {"order": torch.arange(64) // 2}, "each input once"),
    ],
)
@in_integers
def test_the_core_refuses_arrays_that_do_not_fit(cpu, kind, damage, message):
    with pytest.raises(ValueError, match=message):
        cpu.pack_narrow([replace(random_weights(kind, 4, 64, 32), **damage)])
