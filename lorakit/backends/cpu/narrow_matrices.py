"""Hands quantised matrices to the core."""

from collections.abc import Iterator, Sequence

import torch

from lorakit.backends.cpu import _core
from lorakit.backends.narrow import AffineWeights, CodebookWeights, NarrowWeights, Weights

_HALF_TYPES = {
    None: _core.HalfType.none,
    torch.bfloat16: _core.HalfType.bfloat16,
    torch.float16: _core.HalfType.float16,
}


def alike_neighbours(parts: Sequence[Weights]) -> Iterator[list[Weights]]:
    """Runs of parts that can be one product, which rounds and reorders its inputs only once."""
    alike = [parts[0]]
    for part in parts[1:]:
        if _scheme(part) != _scheme(alike[0]):
            yield alike
            alike = []
        alike.append(part)
    yield alike


def pack(
    arena: _core.Arena,
    parts: Sequence[NarrowWeights],
    bias: list[float],
    *,
    exact: bool,
) -> _core.Matrix:
    """The parts must be alike. Unless `exact`, they are multiplied in int16 where their groups allow."""
    scheme = _scheme(parts[0])
    assert scheme is not None
    arrays = []
    for part in parts:
        zeros = part.zeros.numpy() if isinstance(part, AffineWeights) else None
        arrays.append((part.codes.numpy(), part.scales.numpy(), zeros))
    return _core.Matrix.narrow(arena, scheme, arrays, bias, exact)


def _scheme(part: Weights) -> "_core._Scheme | None":
    """All that the rows of one product have in common."""
    if isinstance(part, torch.Tensor):
        return None
    kind = _core.NarrowFormat.float8
    codebook = []
    order = []
    if isinstance(part, CodebookWeights):
        kind = _core.NarrowFormat.codebook
        codebook = part.values.tolist()
    if isinstance(part, AffineWeights):
        kind = _core.NarrowFormat[f"affine{part.bits}"]
        order = [] if part.order is None else part.order.tolist()
    return kind, part.inputs, part.group_size, codebook, order, _HALF_TYPES[part.rounded_to]
