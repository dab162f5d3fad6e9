"""Cuts a step's rows into the tiles that the LoRA kernels work on. Pure functions on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lorakit.backends.cuda.adapter import CudaAdapter, float_bits
from lorakit.backends.indexing import equal_runs
from lorakit.base.batch import Terms

TILE_ROWS = 16  # the fewest that a tensor core multiplies


class RowTile(NamedTuple):
    """Neighbouring rows on the same adapter or blend. One without rows pads a graph's table."""

    first_row: int = 0
    rows: int = 0
    first_term: int = 0
    term_count: int = 0


class TileTerm(NamedTuple):
    """One adapter on one tile. One without sites pads a graph's table."""

    first_row: int = 0
    rows: int = 0
    adapter: int = 0  # its address
    sites: int = 0  # the length of its directory
    first_shrunk_row: int = 0  # where its rows are, between the shrink and the expand
    weight: int = 0  # the bits of a float32


@dataclass(frozen=True)
class Tiling:
    tiles: list[RowTile]
    terms: list[TileTerm]
    shrunk_rows: int  # a row of a blend has one for each of its adapters
    adapters: set[CudaAdapter]

    @property
    def max_ranks(self) -> int:
        return max((adapter.max_ranks for adapter in self.adapters), default=0)


def tiling_of(row_terms: Sequence[Terms]) -> Tiling:
    tiles: list[RowTile] = []
    terms: list[TileTerm] = []
    adapters = set()
    shrunk_rows = 0
    for run, blend in equal_runs(row_terms):
        if not blend:
            continue  # rows on the base model are in no tile, and so cost nothing
        for first in range(run.start, run.stop, TILE_ROWS):
            rows = min(TILE_ROWS, run.stop - first)
            tiles.append(RowTile(first, rows, len(terms), len(blend)))
            for adapter, weight in blend:
                terms.append(
                    TileTerm(first, rows, adapter.address, adapter.sites, shrunk_rows, float_bits(weight)),
                )
                adapters.add(adapter)
                shrunk_rows += rows
    return Tiling(tiles, terms, shrunk_rows, adapters)
