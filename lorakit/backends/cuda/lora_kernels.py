"""Every row's LoRA at one site, in two Triton kernels: shrink to the ranks, then expand onto the outputs.

They read the tables of `tiles.py` and the directories of `adapter.py` field by field, in the order
declared there. No two programs write the same element, so there are no atomics, and a row's sum does
not depend on its neighbours.

Among experts, a row has a site for each expert that it chose. A tile is then a single row, and each of
its choices has programs of its own.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from lorakit.backends.cuda.adapter import ALIGNMENT, PairEntry, SiteEntry
from lorakit.backends.cuda.launching import launch
from lorakit.backends.cuda.tiles import TILE_ROWS, RowTile, TileTerm

_TILE_FIELDS = tl.constexpr(len(RowTile._fields))
_TERM_FIELDS = tl.constexpr(len(TileTerm._fields))
_SITE_FIELDS = tl.constexpr(len(SiteEntry._fields))
_PAIR_FIELDS = tl.constexpr(len(PairEntry._fields))
_ALIGNMENT = tl.constexpr(ALIGNMENT)
# What a program takes at a time.
_ROWS = tl.constexpr(TILE_ROWS)
_RANKS = tl.constexpr(16)
_INPUTS = tl.constexpr(128)
_COLUMNS = tl.constexpr(128)
# A decoding step has few tiles, so the inputs are split among programs to occupy the GPU.
_MOST_SPLITS = 8
_LEAST_SPLIT_INPUTS = 512
# Enough for queries, keys and values of rank 16 side by side. Higher ranks take several turns.
_MOST_RANK_PROGRAMS = 3


@dataclass(frozen=True, eq=False)
class LoraTables:
    tiles: torch.Tensor  # int64 [tiles, fields]
    terms: torch.Tensor  # int64 [terms, fields]
    shrunk_rows: int
    max_ranks: int  # no site of any adapter has more


def add_lora(
    inputs: torch.Tensor,
    outputs: torch.Tensor,
    tables: LoraTables,
    site: int,
    site_offsets: torch.Tensor | None = None,
) -> None:
    """Adds the site's pairs to `outputs` in place, then applies its gain and shift.

    inputs: [rows, width]. outputs: [rows, columns]. Both are contiguous.
    With `site_offsets`, [rows, choices], the outputs have a row for each choice, and the inputs may.
    """
    choices = 1 if site_offsets is None else site_offsets.shape[1]
    input_choices = choices if len(inputs) == len(outputs) else 1
    width = inputs.shape[1]
    columns = outputs.shape[1]
    splits = min(_MOST_SPLITS, triton.cdiv(width, _LEAST_SPLIT_INPUTS))
    split_width = triton.cdiv(width, splits * _INPUTS.value) * _INPUTS.value
    rank_blocks = max(1, triton.cdiv(tables.max_ranks, _RANKS.value))
    shrunk_width = rank_blocks * _RANKS.value
    shrunk = inputs.new_empty(tables.shrunk_rows * choices, splits, shrunk_width, dtype=torch.float32)
    common = shrunk, shrunk_width, tables.terms, site, site_offsets

    grid: tuple[int, ...] = len(tables.terms) * choices, min(rank_blocks, _MOST_RANK_PROGRAMS), splits
    launch(
        _shrink,
        grid,
        *(inputs, *common),
        width=width,
        splits=splits,
        split_width=split_width,
        choices=choices,
        input_choices=input_choices,
    )
    grid = len(tables.tiles) * choices, triton.cdiv(columns, _COLUMNS.value)
    launch(_expand, grid, outputs, *common, tables.tiles, columns, splits=splits, choices=choices)


def by_row(tables: LoraTables, rows: int) -> LoraTables:
    """The same adapters on the same rows, in tiles of one row each."""
    tiles = tables.tiles.new_zeros(rows, len(RowTile._fields))
    terms = tables.terms.new_zeros(tables.shrunk_rows, len(TileTerm._fields))
    launch(_split_tiles, (len(tables.tiles),), tables.tiles, tables.terms, tiles, terms)
    return replace(tables, tiles=tiles, terms=terms)


@triton.jit
def _split_tiles(tiles, terms, row_tiles, row_terms):
    """A tile has a shrunk row for each of its rows and terms, so the new terms take those rows' numbers."""
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    offset = tl.arange(0, _ROWS)
    row = tl.load(tile) + offset
    is_row = offset < tl.load(tile + 1)
    first_term = terms + tl.load(tile + 2) * _TERM_FIELDS
    term_count = tl.load(tile + 3)
    first_shrunk_row = tl.load(first_term + 4)
    first_new_term = first_shrunk_row + offset * term_count
    new_tile = row_tiles + row * _TILE_FIELDS
    tl.store(new_tile, row, is_row)
    tl.store(new_tile + 1, 1, is_row)
    tl.store(new_tile + 2, first_new_term, is_row)
    tl.store(new_tile + 3, term_count, is_row)
    index = 0
    while index < term_count:
        term = first_term + index * _TERM_FIELDS
        adapter = tl.load(term + 2)
        sites = tl.load(term + 3)
        weight = tl.load(term + 5)
        shrunk_row = first_new_term + index
        new_term = row_terms + shrunk_row * _TERM_FIELDS
        tl.store(new_term, row, is_row)
        tl.store(new_term + 1, 1, is_row)
        tl.store(new_term + 2, adapter, is_row)
        tl.store(new_term + 3, sites, is_row)
        tl.store(new_term + 4, shrunk_row, is_row)
        tl.store(new_term + 5, weight, is_row)
        index += 1


@triton.jit
def aligned_pointer(address, element: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(element)), _ALIGNMENT)


@triton.jit
def _float(bits):
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["site"])
def _shrink(
    inputs, shrunk, shrunk_width, terms, site, site_offsets,
    width: tl.constexpr, splits: tl.constexpr, split_width: tl.constexpr,
    choices: tl.constexpr, input_choices: tl.constexpr,
):  # fmt: skip
    """shrunk[row, split, rank] = inputs[row, split's columns] @ down[rank, split's columns]"""
    term = terms + tl.program_id(0) // choices * _TERM_FIELDS
    choice = tl.program_id(0) % choices
    split = tl.program_id(2)
    first_row = tl.load(term)
    if site_offsets is not None:
        site += tl.load(site_offsets + first_row * choices + choice).to(tl.int32)
    sites = tl.load(term + 3)
    if site < sites:
        rows = tl.load(term + 1)
        adapter = tl.load(term + 2)
        first_shrunk_row = tl.load(term + 4)
        entry = aligned_pointer(adapter, tl.int64) + site * _SITE_FIELDS
        down = aligned_pointer(adapter + tl.load(entry), inputs.dtype.element_ty)
        ranks = tl.load(entry + 1).to(tl.int32)
        row = tl.arange(0, _ROWS)[:, None]
        is_row = row < rows
        input_row = (first_row + row) * input_choices + choice % input_choices
        shrunk_row = (first_shrunk_row + row) * choices + choice
        first_rank = tl.program_id(1) * _RANKS
        while first_rank < ranks:
            rank = first_rank + tl.arange(0, _RANKS)[None, :]
            total = tl.zeros((_ROWS, _RANKS), tl.float32)
            for step in range(0, split_width, _INPUTS):
                column = split * split_width + step + tl.arange(0, _INPUTS)
                across = column[None, :]
                along = column[:, None]
                left = tl.load(inputs + input_row * width + across, is_row & (across < width), 0.0)
                right = tl.load(down + rank * width + along, (rank < ranks) & (along < width), 0.0)
                total = tl.dot(left, right, total)
            own = shrunk + (shrunk_row * splits + split) * shrunk_width
            tl.store(own + rank, total, is_row)
            first_rank += tl.num_programs(1) * _RANKS


@triton.jit(do_not_specialize=["site"])
def _expand(
    outputs, shrunk, shrunk_width, terms, site, site_offsets, tiles, columns,
    splits: tl.constexpr, choices: tl.constexpr,
):  # fmt: skip
    """One tile's rows, for one block of columns, through all of the tile's terms."""
    tile = tiles + tl.program_id(0) // choices * _TILE_FIELDS
    choice = tl.program_id(0) % choices
    first_row = tl.load(tile)
    rows = tl.load(tile + 1)
    if site_offsets is not None:
        site += tl.load(site_offsets + first_row * choices + choice).to(tl.int32)
    if rows > 0:
        start = tl.program_id(1) * _COLUMNS
        row = tl.arange(0, _ROWS)[:, None]
        column = start + tl.arange(0, _COLUMNS)[None, :]
        places = outputs + ((first_row + row) * choices + choice) * columns + column
        is_row = row < rows
        inside = is_row & (column < columns)
        total = tl.load(places, inside, 0.0).to(tl.float32)
        index = tl.load(tile + 2)
        stop = index + tl.load(tile + 3)
        while index < stop:
            term = terms + index * _TERM_FIELDS
            sites = tl.load(term + 3)
            if site < sites:
                adapter = tl.load(term + 2)
                first_shrunk_row = tl.load(term + 4)
                weight = _float(tl.load(term + 5))
                entry = aligned_pointer(adapter, tl.int64) + site * _SITE_FIELDS
                own = shrunk + ((first_shrunk_row + row) * choices + choice) * splits * shrunk_width
                total = _add_pairs(
                    total, adapter, entry, weight, own, shrunk_width, is_row, start,
                    splits, outputs.dtype.element_ty,
                )  # fmt: skip
                gain_count = tl.load(entry + 6)
                if start < gain_count:
                    gains = aligned_pointer(adapter + tl.load(entry + 4), tl.float32)
                    shifts = aligned_pointer(adapter + tl.load(entry + 5), tl.float32)
                    gain = tl.load(gains + column, column < gain_count, 1.0)
                    shift = tl.load(shifts + column, column < gain_count, 0.0)
                    total = total * gain + shift
            index += 1
        tl.store(places, total, inside)


@triton.jit
def _add_pairs(
    total, adapter, entry, weight, shrunk, shrunk_width, is_row, start,
    splits: tl.constexpr, element: tl.constexpr,
):  # fmt: skip
    """Adds one site's pairs to the block of columns from `start` on.

    `shrunk` points at each row's ranks.
    """
    pairs = aligned_pointer(adapter + tl.load(entry + 2), tl.int64)
    pair_count = tl.load(entry + 3)
    index = 0
    while index < pair_count:
        pair = pairs + index * _PAIR_FIELDS
        first_column = tl.multiple_of(tl.load(pair + 1).to(tl.int32), _ALIGNMENT)
        columns = tl.multiple_of(tl.load(pair + 2).to(tl.int32), _ALIGNMENT)
        if (first_column < start + _COLUMNS) & (start < first_column + columns):
            up = aligned_pointer(adapter + tl.load(pair), element)
            own = shrunk + tl.load(pair + 3)
            ranks = tl.load(pair + 4)
            scale = weight * _float(tl.load(pair + 5))
            column = (start - first_column + tl.arange(0, _COLUMNS))[None, :]
            is_column = (column >= 0) & (column < columns)
            first_rank = 0
            while first_rank < ranks:
                rank = first_rank + tl.arange(0, _RANKS)
                across = rank[None, :]
                along = rank[:, None]
                left = tl.zeros((_ROWS, _RANKS), tl.float32)
                for split in tl.static_range(splits):
                    left += tl.load(own + split * shrunk_width + across, is_row & (across < ranks), 0.0)
                right = tl.load(up + along * columns + column, (along < ranks) & is_column, 0.0)
                total += scale * tl.dot(left.to(element), right)
                first_rank += _RANKS
        index += 1
    return total
