"""Adapters in plain torch, for the reference backend and for transformers' own layers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

import torch
from torch.nn import functional

from lorakit.backends.protocol import LoraPair, Replacement, Update


class ReferenceAdapter:
    def __init__(self, updates: Mapping[int, Update], device: torch.device, dtype: torch.dtype) -> None:
        self.nbytes = 0
        self._device = device
        self.updates = {site: self._place_update(update, dtype) for site, update in updates.items()}

    def _place_update(self, update: Update, dtype: torch.dtype) -> Update:
        placed = Update()
        for pair in update.pairs:
            down, up = self._place(pair.down, dtype), self._place(pair.up, dtype)
            placed.pairs.append(LoraPair(down, up, pair.first_output, pair.scale))
        if new := update.replacement:
            bias = None if new.bias is None else self._place(new.bias, dtype)
            placed.replacement = Replacement(self._place(new.indices, torch.long), self._place(new.rows, dtype), bias)
        if update.gain_and_shift:
            gain, shift = update.gain_and_shift
            placed.gain_and_shift = self._place(gain), self._place(shift)
        placed.norm = None if update.norm is None else self._place(update.norm)
        return placed

    def _place(self, tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self.nbytes += tensor.numel() * dtype.itemsize
        return tensor.to(self._device, dtype)


PlacedTerms: TypeAlias = tuple[tuple[ReferenceAdapter, float], ...]


def updates_at(terms: Sequence[PlacedTerms], site: int) -> Iterator[tuple[slice, Update, float]]:
    """Each run of rows with each of its updates of the site, and that update's weight."""
    stop = 0
    for shared, group in groupby(terms):
        start, stop = stop, stop + len(list(group))
        for adapter, weight in shared:
            if update := adapter.updates.get(site):
                yield slice(start, stop), update, weight


def adapt_linear(inputs: torch.Tensor, outputs: torch.Tensor, terms: Sequence[PlacedTerms], site: int) -> torch.Tensor:
    """From the base's [rows, outputs] to each row's own, in float32."""
    outputs = outputs.float()
    for rows, update, weight in updates_at(terms, site):
        if new := update.replacement:
            outputs = functional.pad(outputs, (0, max(0, int(new.indices[-1]) + 1 - outputs.shape[1])))
            outputs[rows, new.indices] = functional.linear(inputs[rows], new.rows, new.bias).float()
        _finish(outputs[rows], [functional.linear(inputs[rows], pair.down) for pair in update.pairs], update, weight)
    return outputs


def embed(table: torch.Tensor, ids: torch.Tensor, terms: Sequence[PlacedTerms], site: int) -> torch.Tensor:
    outputs = table[ids.clamp(max=len(table) - 1)].float()  # an added token's row comes from its adapter
    for rows, update, weight in updates_at(terms, site):
        if new := update.replacement:
            places = torch.searchsorted(new.indices, ids[rows]).clamp(max=len(new.indices) - 1)
            outputs[rows] = torch.where((new.indices[places] == ids[rows])[:, None], new.rows[places], outputs[rows])
        _finish(outputs[rows], [pair.down[ids[rows]] for pair in update.pairs], update, weight)
    return outputs


def _finish(outputs: torch.Tensor, ranks: list[torch.Tensor], update: Update, weight: float) -> None:
    for pair, narrow in zip(update.pairs, ranks, strict=True):
        columns = slice(pair.first_output, pair.first_output + len(pair.up))
        outputs[:, columns] += weight * pair.scale * functional.linear(narrow, pair.up).float()
    if update.gain_and_shift:
        gain, shift = update.gain_and_shift
        outputs[:, : len(gain)].mul_(gain).add_(shift)
