"""Every row's LoRA at one site, in two Triton kernels: shrink to the ranks, then expand onto the outputs.

They read the tables of `tiles.py` and the directories of `adapter.py` field by field, in the order declared there.
No two programs write the same element, so there are no atomics, and a row's sum does not depend on its neighbours.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from lorakit.backends.cuda.adapter import ALIGNMENT, PairEntry, SiteEntry
from lorakit.backends.cuda.launching import launch
from lorakit.backends.cuda.tiles import TILE_ROWS, Term, Tile

_TILE_FIELDS, _TERM_FIELDS = tl.constexpr(len(Tile._fields)), tl.constexpr(len(Term._fields))
_SITE_FIELDS, _PAIR_FIELDS = tl.constexpr(len(SiteEntry._fields)), tl.constexpr(len(PairEntry._fields))
_ALIGNMENT, _ROWS = tl.constexpr(ALIGNMENT), tl.constexpr(TILE_ROWS)
# What a program takes at a time.
_RANKS, _INPUTS, _COLUMNS = tl.constexpr(16), tl.constexpr(128), tl.constexpr(128)
# A decoding step has few tiles, so the inputs are split among programs to occupy the GPU.
_MOST_SPLITS, _LEAST_SPLIT_INPUTS = 8, 512
# Enough for queries, keys and values of rank 16 side by side. Higher ranks take several turns.
_MOST_RANK_PROGRAMS = 3


@dataclass(frozen=True)
class LoraTables:
    tiles: torch.Tensor  # int64 [tiles, fields]
    terms: torch.Tensor  # int64 [terms, fields]
    slots: int
    widest: int  # no site of any adapter has more ranks


def add_lora(inputs: torch.Tensor, outputs: torch.Tensor, tables: LoraTables, site: int) -> None:
    """Add the site's pairs to `outputs` in place, and then apply its gain and shift. Both are contiguous."""
    width, columns = inputs.shape[1], outputs.shape[1]
    splits = min(_MOST_SPLITS, triton.cdiv(width, _LEAST_SPLIT_INPUTS))
    rank_blocks = max(1, triton.cdiv(tables.widest, _RANKS.value))
    narrow = inputs.new_empty(tables.slots, splits, rank_blocks * _RANKS.value, dtype=torch.float32)
    shared = narrow, narrow.shape[2], tables.terms, site
    launch(
        _shrink,
        (len(tables.terms), min(rank_blocks, _MOST_RANK_PROGRAMS), splits),
        *(inputs, *shared),
        width=width,
        splits=splits,
        split_width=triton.cdiv(width, splits * _INPUTS.value) * _INPUTS.value,
    )
    grid = len(tables.tiles), triton.cdiv(columns, _COLUMNS.value)
    launch(_expand, grid, outputs, *shared, tables.tiles, columns, splits=splits)


@triton.jit
def _pointer(address, element: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(element)), _ALIGNMENT)


@triton.jit
def _float(bits):
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["site"])
def _shrink(
    inputs, narrow, narrow_width, terms, site, width: tl.constexpr, splits: tl.constexpr, split_width: tl.constexpr
):
    """narrow[slot, split, rank] = inputs[row, split's columns] @ down[rank, split's columns]"""
    term, split = terms + tl.program_id(0) * _TERM_FIELDS, tl.program_id(2)
    if site < tl.load(term + 3):
        first_row, rows, adapter, first_slot = tl.load(term), tl.load(term + 1), tl.load(term + 2), tl.load(term + 4)
        entry = _pointer(adapter, tl.int64) + site * _SITE_FIELDS
        down, ranks = _pointer(adapter + tl.load(entry), inputs.dtype.element_ty), tl.load(entry + 1).to(tl.int32)
        row = tl.arange(0, _ROWS)[:, None]
        first_rank = tl.program_id(1) * _RANKS
        while first_rank < ranks:
            rank = first_rank + tl.arange(0, _RANKS)[None, :]
            total = tl.zeros((_ROWS, _RANKS), tl.float32)
            for step in range(0, split_width, _INPUTS):
                column = split * split_width + step + tl.arange(0, _INPUTS)
                across, along = column[None, :], column[:, None]
                left = tl.load(inputs + (first_row + row) * width + across, (row < rows) & (across < width), 0.0)
                right = tl.load(down + rank * width + along, (rank < ranks) & (along < width), 0.0)
                total = tl.dot(left, right, total)
            tl.store(narrow + ((first_slot + row) * splits + split) * narrow_width + rank, total, row < rows)
            first_rank += tl.num_programs(1) * _RANKS


@triton.jit(do_not_specialize=["site"])
def _expand(outputs, narrow, narrow_width, terms, site, tiles, columns, splits: tl.constexpr):
    """One tile's rows, for one block of columns, through all of the tile's terms."""
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    first_row, rows = tl.load(tile), tl.load(tile + 1)
    if rows > 0:
        start = tl.program_id(1) * _COLUMNS
        row, column = tl.arange(0, _ROWS)[:, None], start + tl.arange(0, _COLUMNS)[None, :]
        places, inside = outputs + (first_row + row) * columns + column, (row < rows) & (column < columns)
        total = tl.load(places, inside, 0.0).to(tl.float32)
        index = tl.load(tile + 2)
        stop = index + tl.load(tile + 3)
        while index < stop:
            term = terms + index * _TERM_FIELDS
            if site < tl.load(term + 3):
                adapter, weight = tl.load(term + 2), _float(tl.load(term + 5))
                entry = _pointer(adapter, tl.int64) + site * _SITE_FIELDS
                own = narrow + (tl.load(term + 4) + row) * splits * narrow_width
                total = _add_pairs(
                    total,
                    adapter,
                    entry,
                    weight,
                    own,
                    narrow_width,
                    row < rows,
                    start,
                    splits,
                    outputs.dtype.element_ty,
                )
                gained = tl.load(entry + 6)
                if start < gained:
                    gain = tl.load(_pointer(adapter + tl.load(entry + 4), tl.float32) + column, column < gained, 1.0)
                    shift = tl.load(_pointer(adapter + tl.load(entry + 5), tl.float32) + column, column < gained, 0.0)
                    total = total * gain + shift
            index += 1
        tl.store(places, total, inside)


@triton.jit
def _add_pairs(
    total, adapter, entry, weight, narrow, narrow_width, is_row, start, splits: tl.constexpr, element: tl.constexpr
):
    """Adds one site's pairs to the block of columns from `start` on. `narrow` points at each row's ranks."""
    pairs, count, index = _pointer(adapter + tl.load(entry + 2), tl.int64), tl.load(entry + 3), 0
    while index < count:
        pair = pairs + index * _PAIR_FIELDS
        first_column = tl.multiple_of(tl.load(pair + 1).to(tl.int32), _ALIGNMENT)
        columns = tl.multiple_of(tl.load(pair + 2).to(tl.int32), _ALIGNMENT)
        if (first_column < start + _COLUMNS) & (start < first_column + columns):
            up, scale = _pointer(adapter + tl.load(pair), element), weight * _float(tl.load(pair + 5))
            own, ranks, first_rank = narrow + tl.load(pair + 3), tl.load(pair + 4), 0
            column = (start - first_column + tl.arange(0, _COLUMNS))[None, :]
            while first_rank < ranks:
                rank = first_rank + tl.arange(0, _RANKS)
                across, along = rank[None, :], rank[:, None]
                left = tl.zeros((_ROWS, _RANKS), tl.float32)
                for split in tl.static_range(splits):
                    left += tl.load(own + split * narrow_width + across, is_row & (across < ranks), 0.0)
                right = tl.load(
                    up + along * columns + column, (along < ranks) & (column >= 0) & (column < columns), 0.0
                )
                total += scale * tl.dot(left.to(element), right)
                first_rank += _RANKS
        index += 1
    return total
