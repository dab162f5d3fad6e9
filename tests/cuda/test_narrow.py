"""Products with quantised matrices, against the weights that their layouts define."""

from dataclasses import replace

import pytest
import torch
from narrow_weights import KINDS, random_weights

from lorakit.backends.cuda import narrow_kernels
from lorakit.backends.cuda.backend import CudaBackend
from lorakit.backends.narrow import Float8Weights, NarrowWeights


@pytest.fixture
def backend(gpu, narrow):
    return CudaBackend(gpu, narrow)


def random(backend, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(backend.device, backend.dtype)


def widened(parts, dtype):
    wide = [part.rows(0, part.outputs) if isinstance(part, NarrowWeights) else part.cpu() for part in parts]
    return torch.cat([each.to(dtype) for each in wide])


def assert_is_product(got, inputs, parts, bias=None):
    """Each output by itself, to one rounding."""
    expected = inputs.cpu().double() @ widened(parts, inputs.dtype).double().T
    if bias is not None:
        expected += bias.cpu().double()
    eps = torch.finfo(inputs.dtype).eps
    # cuBLAS may round a partial sum too, which is as large as a typical output.
    slack = eps * float(expected.std()) if got.is_cuda else 1e-4
    assert got.dtype == inputs.dtype
    torch.testing.assert_close(got.cpu().double(), expected, rtol=eps, atol=slack)


def check(backend, rows, parts, bias=None):
    inputs = random(backend, rows, parts[0].shape[1])
    matrix = backend.pack_narrow(parts, bias)
    assert_is_product(narrow_kernels.multiply(inputs, matrix), inputs, parts, bias)
    return matrix


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("inputs", "group_size"), [(256, 64), (131, 7), (200, 48), (300, 256), (141, 141), (1, 1)])
def test_every_weight_is_the_layouts_own_rounded_once(backend, kind, inputs, group_size):
    """A row of the identity picks one column, so nothing is lost in a sum."""
    part = random_weights(kind, 5, inputs, group_size)
    matrix = backend.pack_narrow([part])
    identity = torch.eye(max(inputs, 257), inputs, dtype=backend.dtype, device=backend.device)
    expected = widened([part], backend.dtype).T
    assert torch.equal(narrow_kernels.multiply(identity, matrix)[:inputs].cpu(), expected)
    last = narrow_kernels.multiply(identity[:inputs][-16:], matrix)
    assert torch.equal(last.cpu(), expected[-16:])


def test_every_fp8_code(backend):
    codes = torch.tensor([[code] for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    part = Float8Weights(inputs=1, group_size=1, codes=codes, scales=torch.ones(254, 1))
    one = torch.ones(1, 1, dtype=backend.dtype, device=backend.device)
    got = narrow_kernels.multiply(one, backend.pack_narrow([part]))
    assert torch.equal(got.cpu().float().T, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("kind", "rows", "outputs", "inputs"),
    [
        ("codebook", 1, 70, 1100),
        ("ordered4", 17, 3, 1537),
        ("affine8", 70, 65, 520),
        ("float8", 256, 2, 24),
        ("affine4", 2, 1030, 8),
    ],
)
def test_ragged_tiles_and_splits(backend, kind, rows, outputs, inputs):
    check(backend, rows, [random_weights(kind, outputs, inputs, 32)], random(backend, outputs, seed=1))


@pytest.mark.parametrize("rows", [3, 260])
@pytest.mark.parametrize("has_bias", [False, True])
def test_fused_parts_of_mixed_kinds(backend, rows, has_bias):
    parts = [random_weights(kind, 5 + seed, 72, 8 * (seed + 1), seed) for seed, kind in enumerate(KINDS)]
    parts.insert(2, random(backend, 7, 72, seed=2))
    check(backend, rows, parts, random(backend, 52, seed=1) if has_bias else None)


@pytest.mark.parametrize("kind", KINDS)
def test_neighbours_are_joined_only_if_they_share_their_codebook_or_order(backend, kind):
    first, second, third = (random_weights(kind, 3 + seed, 40, 16, seed) for seed in range(3))
    shared = {name: getattr(first, name) for name in ("values", "order") if getattr(first, name, None) is not None}
    parts = [first, replace(second, **shared), third, random_weights(kind, 2, 40, 8)]
    matrix = check(backend, 2, parts)
    assert [part.outputs for part in matrix.parts] == ([7, 5, 2] if shared else [12, 2])
    assert torch.equal(backend.unpack_matrix(matrix, 0, 14), widened(parts, torch.float32))


def test_a_long_prompt_widens_a_slab_at_a_time_and_a_short_one_nothing(backend, monkeypatch):
    slabs = []
    multiply = narrow_kernels._multiply_wide

    def watched(inputs, weight, *others):
        slabs.append(len(weight))
        multiply(inputs, weight, *others)

    monkeypatch.setattr(narrow_kernels, "_multiply_wide", watched)
    monkeypatch.setattr(narrow_kernels, "_SLAB_WEIGHTS", 100 * 24)
    monkeypatch.delattr(NarrowWeights, "slabs")
    parts = [random_weights("ordered4", 150, 24, 8)]
    check(backend, 1, parts)
    assert slabs == []
    check(backend, 257, parts, random(backend, 150, seed=1))
    assert slabs == [64, 64, 22]


def test_no_rows(backend):
    matrix = backend.pack_narrow([random_weights("ordered8", 5, 24, 8), random(backend, 2, 24)])
    assert narrow_kernels.multiply(random(backend, 0, 24), matrix).shape == (0, 7)


def test_a_row_of_nan_stays_in_its_row(backend):
    inputs = random(backend, 3, 21)
    inputs[1] = torch.nan
    got = narrow_kernels.multiply(inputs, backend.pack_narrow([random_weights("codebook", 5, 21, 8)]))
    assert got.isnan().any(1).tolist() == [False, True, False]


def test_what_stands_beyond_a_row_cannot_overflow(backend):
    """Every weight is zero. A code of 0, as padding has, would be beyond float16."""
    part = random_weights("affine8", 2, 5, 5)
    part.codes.fill_(255)
    part.zeros.fill_(255)
    part.scales.fill_(1000)
    assert not narrow_kernels.multiply(random(backend, 1, 5), backend.pack_narrow([part])).any()


def test_a_graph_multiplies_the_inputs_of_each_replay(gpu, backend):
    parts = [random_weights("ordered4", 9, 40, 16), random(backend, 4, 40), random_weights("codebook", 5, 40, 8)]
    bias = random(backend, 18, seed=1)
    matrix = backend.pack_narrow(parts, bias)
    inputs = random(backend, 2, 40)
    outputs = random(backend, 2, 18)
    replay = gpu.capture(lambda: outputs.copy_(narrow_kernels.multiply(inputs, matrix)))
    for seed in (2, 3):
        inputs.copy_(random(backend, 2, 40, seed=seed))
        replay()
        assert_is_product(outputs, inputs, parts, bias)
