"""Which parts of a quantised matrix one kernel can serve."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lorakit.backends.narrow import AffineWeights, CodebookWeights, NarrowWeights, Weights


def layout_of(part: Weights) -> tuple[object, ...]:
    """Parts of the same layout and shape run the same compiled kernels."""
    if isinstance(part, torch.Tensor):
        return ()
    return type(part), part.bits, part.group_size, _table_of(part) is None


def join_alike(parts: Sequence[Weights]) -> list[Weights]:
    """Stacks neighbours that differ only in their rows.

    Queries, keys and values then take one launch. Keys alone are too few to occupy a GPU.
    """
    joined: list[Weights] = []
    for part in parts:
        last = joined[-1] if joined else None
        if isinstance(last, NarrowWeights) and isinstance(part, NarrowWeights) and _are_alike(last, part):
            joined[-1] = _stack(last, part)
        else:
            joined.append(part)
    return joined


def _table_of(part: NarrowWeights) -> torch.Tensor | None:
    """What all of its rows share."""
    if isinstance(part, CodebookWeights):
        return part.values
    if isinstance(part, AffineWeights):
        return part.order
    return None


def _are_alike(upper: NarrowWeights, lower: NarrowWeights) -> bool:
    if layout_of(upper) != layout_of(lower):
        return False
    table = _table_of(upper)
    other = _table_of(lower)
    return table is None or other is None or torch.equal(table, other)


def _stack(upper: NarrowWeights, lower: NarrowWeights) -> NarrowWeights:
    codes = torch.cat([upper.codes, lower.codes])
    scales = torch.cat([upper.scales, lower.scales])
    if isinstance(upper, AffineWeights) and isinstance(lower, AffineWeights):
        return replace(upper, codes=codes, scales=scales, zeros=torch.cat([upper.zeros, lower.zeros]))
    return replace(upper, codes=codes, scales=scales)
