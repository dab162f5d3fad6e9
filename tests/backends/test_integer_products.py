"""Products on weights of 12 and 8 bits, at every level, against float64."""

import pytest
import torch

from lorakit.backends.protocol import LoraPair, Update

pytestmark = pytest.mark.parametrize("bits", [12, 8])

# Of an output, as a share of the L2 norm of its terms: about six standard deviations of the weights' rounding.
TOLERANCE = {12: 4e-3, 8: 5e-2}
ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 37)


@pytest.fixture
def dtype():
    """So that the weights arrive with all their bits."""
    return torch.float32


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def multiply(cpu, values, matrix):
    return cpu.project(values, matrix, (), 0)


def assert_near_exact(cpu, bits, values, weights):
    """Both for rows that share a slab, and for one that streams."""
    matrix = cpu.pack_rounded([weights], None, bits)
    got = multiply(cpu, values, matrix)
    exact = values.double() @ weights.double().T
    norms = (values.double().square() @ weights.double().square().T).sqrt()
    assert ((got - exact).abs() <= TOLERANCE[bits] * norms).all()
    assert torch.equal(multiply(cpu, values[:1], matrix), got[:1])


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (31, 17), (64, 64), (257, 215), (700, 83)])
def test_it_multiplies_by_the_weights_that_it_reads_back(cpu, bits, inputs, outputs):
    weights = random(outputs, inputs, seed=1)
    bias = random(outputs, seed=2)
    matrix = cpu.pack_rounded(weights.split(40), bias, bits)
    rounded = cpu.unpack_matrix(matrix, 0, outputs)
    assert (rounded - weights).norm() <= TOLERANCE[bits] / 6 * weights.norm()

    values = random(53, inputs)
    whole = multiply(cpu, values, matrix)
    expected = values.double() @ rounded.double().T + bias
    assert (whole - expected).abs().max() <= 1e-4 * expected.abs().max()
    for count in ROW_COUNTS:
        assert torch.equal(multiply(cpu, values[-count:], matrix), whole[-count:])


def test_neither_tasks_nor_threads_change_a_bit(cpu, bits):
    weights = random(150, 520, seed=1)
    weights[::7, 300] = 1e4
    matrix = cpu.pack_rounded([weights], random(150), bits)
    pair = LoraPair(random(5, 520, seed=2), random(150, 5, seed=3), 0, 0.5)
    terms = ((cpu.pack_adapter({0: Update(pairs=[pair])}), 1.0),)
    values = random(277, 520)
    whole = cpu.project(values, matrix, terms, 0)
    for threads, count in [(1, 277), (2, 100), (5, 1), (1, 3)]:
        other = type(cpu)(cpu.dtype, cpu.level, threads)
        assert torch.equal(other.project(values[-count:], matrix, terms, 0), whole[-count:])


@pytest.mark.parametrize("nonzero", [1, 2, 3, 4, 5, 32, 255, 256])
def test_the_largest_sums_do_not_overflow(cpu, bits, nonzero):
    """Cauchy-Schwarz is tight when the two sides are parallel."""
    signs = random(9, 256).sign()
    signs[:, nonzero:] = 0
    signs = torch.cat([signs, -signs, signs.abs(), -signs.abs()])
    got = multiply(cpu, signs, cpu.pack_rounded([signs], None, bits))
    assert (got - signs @ signs.T).abs().max() <= TOLERANCE[bits] / 6 * nonzero


@pytest.mark.parametrize(("input_size", "weight_size"), [(1e30, 1e-25), (1e-25, 1e30), (1e15, 1e15), (1e-12, 1e-12)])
def test_sizes_whose_squares_leave_float32(cpu, bits, input_size, weight_size):
    assert_near_exact(cpu, bits, random(9, 300) * input_size, random(40, 300, seed=1) * weight_size)


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_huge_inputs_with_tiny_weights_and_the_reverse(cpu, bits, size):
    factors = torch.ones(300)
    factors[[3, 200]] = size
    factors[[4, 299]] = 1 / size
    assert_near_exact(cpu, bits, random(9, 300) * factors, random(40, 300, seed=1) / factors)


def test_a_huge_input_that_no_output_reads(cpu, bits):
    values = random(9, 300)
    weights = random(40, 300, seed=1)
    values[:, 17] = 1e8
    weights[:, 17] = 0
    assert_near_exact(cpu, bits, values, weights)


def test_huge_weights_do_not_coarsen_their_neighbours(cpu, bits):
    """Their inputs are zero in some rows, which so see the neighbours alone."""
    values = random(9, 300)
    weights = random(200, 300, seed=1)
    values[::2, [5, 6, 290]] = 0
    weights[3, 5] = 1e8
    weights[3, 6] = -1e4
    weights[199, 290] = 1e3
    assert_near_exact(cpu, bits, values, weights)
    assert cpu.unpack_matrix(cpu.pack_rounded([weights], None, bits), 3, 1)[0, 5:7].tolist() == [1e8, -1e4]


def test_a_huge_input_costs_other_runs_and_rows_nothing(cpu, bits):
    values = random(9, 512)
    weights = random(40, 512, seed=1)
    values[0, 7] = 1e7
    weights[:3, :256] = 0
    matrix = cpu.pack_rounded([weights], None, bits)
    got = multiply(cpu, values, matrix)
    values[0, 7] = 0
    without = multiply(cpu, values, matrix)
    assert torch.equal(got[1:], without[1:])
    assert torch.equal(got[0, :3], without[0, :3])
    assert torch.allclose(got[0, 3:], 1e7 * cpu.unpack_matrix(matrix, 3, 37)[:, 7], rtol=1e-4, atol=100)


def test_runs_of_zeros_add_nothing(cpu, bits):
    values = random(9, 768)
    weights = random(40, 768, seed=1)
    values[:, :256] = 0
    values[4] = 0
    weights[:, 512:] = 0
    weights[9] = 0
    assert_near_exact(cpu, bits, values, weights)
    assert_near_exact(cpu, bits, values, torch.zeros(40, 768))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("count", [2, 13])
def test_an_input_that_is_not_finite_spoils_its_row_alone(cpu, bits, poison, count):
    values = random(count, 300)
    weights = random(40, 300, seed=1)
    weights[:, 150] = 0
    matrix = cpu.pack_rounded([weights], None, bits)
    clean = multiply(cpu, values, matrix)
    for place in (0, 150, 299):
        poisoned = values.clone()
        poisoned[0, place] = poison
        got = multiply(cpu, poisoned, matrix)
        assert got[0].isnan().all()
        assert torch.equal(got[1:], clean[1:])


def test_a_weight_that_is_not_finite_spoils_its_output_alone(cpu, bits):
    weights = random(4, 300)
    weights[0, 299] = torch.inf
    weights[2, 1] = torch.nan
    matrix = cpu.pack_rounded([weights], None, bits)
    assert multiply(cpu, torch.ones(1, 300), matrix).isfinite().tolist() == [[False, True, False, True]]
    assert cpu.unpack_matrix(matrix, 0, 4).isfinite().all(1).tolist() == [False, True, False, True]


def test_a_weight_takes_little_more_than_its_bits(cpu, bits):
    """Even in a pruned matrix, whose few weights are all far above the mean."""
    weights = random(64, 2048) * (random(64, 2048, seed=1) > 2)
    assert cpu.pack_rounded([weights], None, bits).nbytes * 8 / weights.numel() < bits + 1
