"""The layouts of quantised matrices, against their definitions, and the reference backend on them."""

import pytest
import torch
from narrow_weights import KINDS, random_weights

from lorakit.backends import narrow
from lorakit.backends.torch.reference import ReferenceBackend


def by_definition(kind, weights, row, column):
    if weights.bits == 4:
        code = int(weights.codes[row, column // 2]) >> 4 * (column % 2) & 15
    else:
        code = int(weights.codes[row, column])
    group = column // weights.group_size
    if kind == "codebook":
        level = weights.values[code]
    elif kind == "float8":
        exponent, fraction = divmod(code & 127, 8)
        size = (1 + fraction / 8) * 2.0 ** (exponent - 7) if exponent else fraction / 512
        level = -size if code > 127 else size
    else:
        level = code - int(weights.zeros[row, group])
    return level * weights.scales[row, group]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_what_the_layout_says(kind):
    weights = random_weights(kind, 4, 21, 8)
    order = weights.order if kind.startswith("ordered") else range(21)
    expected = torch.zeros(2, 21)
    for row in range(2):
        for column, place in enumerate(order):
            expected[row, place] = by_definition(kind, weights, row + 1, column)
    assert torch.equal(weights.rows(1, 2), expected)


def test_the_reference_backend_multiplies_a_mixed_stack_and_keeps_it_narrow(monkeypatch):
    monkeypatch.setattr(narrow, "_SLAB_WEIGHTS", 500)
    parts = [random_weights(kind, 9, 96, 32, seed) for seed, kind in enumerate(KINDS)]
    whole = torch.randn(5, 96)
    wide = torch.cat([whole, *(part.rows(0, 9) for part in parts)])
    bias = torch.randn(len(wide))
    inputs = torch.randn(3, 96)

    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    matrix = backend.pack_narrow([whole, *parts], bias)
    found = backend.project(inputs, matrix, (), 0)
    torch.testing.assert_close(found, inputs @ wide.T + bias, atol=1e-4, rtol=0)
    assert torch.equal(backend.unpack_matrix(matrix, 3, 20), wide[3:23])
    assert matrix.nbytes < wide.nbytes / 2
