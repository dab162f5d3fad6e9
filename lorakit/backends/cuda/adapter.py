"""An adapter as one buffer on the GPU, which begins with a directory of what it holds.

A kernel is given only the buffer's address, in a table that is written anew each step. So no graph holds anything of
an adapter, and there is no pool of adapters to size, fill or clear.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from lorakit.backends.protocol import LoraPair, Replacement, Update

# In bytes for the start of a tensor, and in columns for an up matrix. Wide loads need both.
ALIGNMENT = 16


class SiteEntry(NamedTuple):
    """The directory has one for each site, as int64.

    Places are in bytes from the start of the buffer.
    """

    down: int = 0  # the down matrices of the site's pairs, stacked: [ranks, inputs]
    ranks: int = 0
    pairs: int = 0  # the place of their entries
    pair_count: int = 0
    gain: int = 0  # float32, and so is the shift
    shift: int = 0
    gain_count: int = 0


class PairEntry(NamedTuple):
    up: int  # transposed, and widened with zeros to aligned columns: [rank, columns]
    first_column: int
    columns: int
    first_rank: int  # among the site's
    rank: int
    scale: int  # the bits of a float32


def float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


class _Part(NamedTuple):
    place: int
    tensor: torch.Tensor
    dtype: torch.dtype

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        stop = self.place + self.tensor.numel() * self.dtype.itemsize
        return buffer[self.place : stop].view(self.dtype).view(self.tensor.shape)


# Gives a buffer of so many bytes on the GPU, once the function has filled its copy on the host.
Upload = Callable[[int, Callable[[torch.Tensor], None]], torch.Tensor]


class CudaAdapter:
    """`updates` are views of the buffer, for whatever runs through torch operations."""

    def __init__(self, updates: Mapping[int, Update], dtype: torch.dtype, upload: Upload) -> None:
        self.sites = max(updates, default=-1) + 1
        # The sites at which the kernels do not do everything.
        self.torch_sites = {site for site, each in updates.items() if each.replacement or each.norm is not None}
        layout = _Layout(dtype)
        directory = torch.zeros(self.sites, len(SiteEntry._fields), dtype=torch.long)
        layout.add(directory, torch.long)
        sites = {site: _Site(update, layout) for site, update in updates.items()}
        self.max_ranks = max((site.entry.ranks for site in sites.values()), default=0)
        for site, laid_out in sites.items():
            directory[site] = torch.tensor(laid_out.entry)
        self.nbytes = layout.nbytes
        self._buffer = upload(self.nbytes, layout.fill)
        self.address = self._buffer.data_ptr()
        self.updates = {site: laid_out.within(self._buffer) for site, laid_out in sites.items()}


class _Layout:
    def __init__(self, dtype: torch.dtype) -> None:
        self.nbytes = 0
        self._dtype = dtype
        self._parts: list[_Part] = []

    def add(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> _Part:
        part = _Part(self.nbytes, tensor, dtype or self._dtype)
        self._parts.append(part)
        self.nbytes += tensor.numel() * part.dtype.itemsize
        self.nbytes += -self.nbytes % ALIGNMENT
        return part

    def fill(self, buffer: torch.Tensor) -> None:
        for part in self._parts:
            part.within(buffer).copy_(part.tensor)


class _Site:
    def __init__(self, update: Update, layout: _Layout) -> None:
        self.entry = SiteEntry()
        self._pairs: list[tuple[LoraPair, _Part]] = []
        if update.pairs:
            self._add_pairs(update.pairs, layout)
        self._gain_and_shift = [layout.add(vector, torch.float32) for vector in update.gain_and_shift or ()]
        if self._gain_and_shift:
            gain, shift = self._gain_and_shift
            self.entry = self.entry._replace(
                gain=gain.place,
                shift=shift.place,
                gain_count=len(gain.tensor),
            )
        self._norm = None if update.norm is None else layout.add(update.norm, torch.float32)
        self._replacement: list[_Part] = []
        if update.replacement:
            new = update.replacement
            self._replacement = [layout.add(new.indices, torch.long), layout.add(new.rows)]
            if new.bias is not None:
                self._replacement.append(layout.add(new.bias))

    def _add_pairs(self, pairs: list[LoraPair], layout: _Layout) -> None:
        self._down = layout.add(torch.cat([pair.down for pair in pairs]))
        entries = []
        ranks = 0
        for pair in pairs:
            outputs, rank = pair.up.shape
            before = pair.first_output % ALIGNMENT
            after = -(before + outputs) % ALIGNMENT
            up = layout.add(functional.pad(pair.up.T, (before, after)))
            entry = PairEntry(
                up=up.place,
                first_column=pair.first_output - before,
                columns=before + outputs + after,
                first_rank=ranks,
                rank=rank,
                scale=float_bits(pair.scale),
            )
            entries.append(entry)
            self._pairs.append((pair, up))
            ranks += rank
        table = layout.add(torch.tensor(entries), torch.long)
        self.entry = SiteEntry(self._down.place, ranks, table.place, len(pairs))

    def within(self, buffer: torch.Tensor) -> Update:
        update = Update(norm=self._norm.within(buffer) if self._norm else None)
        start = 0
        for pair, up in self._pairs:
            down = self._down.within(buffer).narrow(0, start, len(pair.down))
            own_columns = up.within(buffer).narrow(1, pair.first_output % ALIGNMENT, len(pair.up))
            update.pairs.append(replace(pair, down=down, up=own_columns.T))
            start += len(down)
        if self._gain_and_shift:
            gain, shift = (part.within(buffer) for part in self._gain_and_shift)
            update.gain_and_shift = gain, shift
        if self._replacement:
            update.replacement = Replacement(*(part.within(buffer) for part in self._replacement))
        return update
