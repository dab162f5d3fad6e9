"""Cuts a step's rows into the tiles that the LoRA kernels work on. Pure functions on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from lorakit.backends.cuda.adapter import CudaAdapter, float_bits
from lorakit.base.batch import Terms

TILE_ROWS = 16  # the fewest that a tensor core multiplies


class Tile(NamedTuple):
    """Neighbouring rows on the same adapter or blend. One without rows pads a graph's table."""

    first_row: int = 0
    rows: int = 0
    first_term: int = 0
    term_count: int = 0


class Term(NamedTuple):
    """One adapter on one tile. One without sites pads a graph's table."""

    first_row: int = 0
    rows: int = 0
    adapter: int = 0  # its address
    sites: int = 0  # the length of its directory
    first_slot: int = 0  # where its rows are, between the shrink and the expand
    weight: int = 0  # the bits of a float32


@dataclass(frozen=True)
class Tiling:
    tiles: list[Tile]
    terms: list[Term]
    slots: int
    adapters: set[CudaAdapter]

    @property
    def widest(self) -> int:
        return max((adapter.widest for adapter in self.adapters), default=0)


def tiling_of(row_terms: Sequence[Terms]) -> Tiling:
    """Rows on the base model are in no tile, and so cost nothing."""
    tiles: list[Tile] = []
    terms: list[Term] = []
    adapters, slots, stop = set(), 0, 0
    for blend, run in groupby(row_terms):
        start, stop = stop, stop + len(list(run))
        for first in range(start, stop, TILE_ROWS) if blend else ():
            rows = min(TILE_ROWS, stop - first)
            tiles.append(Tile(first, rows, len(terms), len(blend)))
            for adapter, weight in blend:
                terms.append(Term(first, rows, adapter.address, adapter.sites, slots, float_bits(weight)))
                adapters.add(adapter)
                slots += rows
    return Tiling(tiles, terms, slots, adapters)
