"""Adapters in plain torch, for the reference backend and for transformers' own layers."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn import functional

from lorakit.backends.indexing import equal_runs
from lorakit.backends.protocol import LoraPair, Replacement, Update
from lorakit.base.batch import Terms


class ReferenceAdapter:
    def __init__(self, updates: Mapping[int, Update], device: torch.device, dtype: torch.dtype) -> None:
        self.nbytes = 0
        self._device = device
        self.updates = {site: self._place_update(update, dtype) for site, update in updates.items()}

    def _place_update(self, update: Update, dtype: torch.dtype) -> Update:
        placed = Update()
        for pair in update.pairs:
            down = self._place(pair.down, dtype)
            up = self._place(pair.up, dtype)
            placed.pairs.append(LoraPair(down, up, pair.first_output, pair.scale))
        if update.replacement:
            placed.replacement = self._place_replacement(update.replacement, dtype)
        if update.gain_and_shift:
            gain, shift = update.gain_and_shift
            placed.gain_and_shift = self._place(gain), self._place(shift)
        if update.norm is not None:
            placed.norm = self._place(update.norm)
        return placed

    def _place_replacement(self, replacement: Replacement, dtype: torch.dtype) -> Replacement:
        indices = self._place(replacement.indices, torch.long)
        rows = self._place(replacement.rows, dtype)
        bias = None if replacement.bias is None else self._place(replacement.bias, dtype)
        return Replacement(indices, rows, bias)

    def _place(self, tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self.nbytes += tensor.numel() * dtype.itemsize
        return tensor.to(self._device, dtype)


def updates_at(terms: Sequence[Terms], site: int) -> Iterator[tuple[slice, Update, float]]:
    """Each run of rows with each of its updates of the site, and that update's weight."""
    for rows, blend in equal_runs(terms):
        for adapter, weight in blend:
            if site in adapter.updates:
                yield rows, adapter.updates[site], weight


def adapt_linear(
    inputs: torch.Tensor,
    outputs: torch.Tensor,
    terms: Sequence[Terms],
    site: int,
) -> torch.Tensor:
    """From the base's [rows, outputs] to each row's own, in float32."""
    outputs = outputs.float()
    for rows, update, weight in updates_at(terms, site):
        replacement = update.replacement
        if replacement:
            added_columns = int(replacement.indices[-1]) + 1 - outputs.shape[1]
            outputs = functional.pad(outputs, (0, max(0, added_columns)))
            replaced = functional.linear(inputs[rows], replacement.rows, replacement.bias)
            outputs[rows, replacement.indices] = replaced.float()
        for pair in update.pairs:
            _add_expanded(outputs[rows], functional.linear(inputs[rows], pair.down), pair, weight)
        apply_gain_and_shift(outputs, rows, update)
    return outputs


def embed(table: torch.Tensor, ids: torch.Tensor, terms: Sequence[Terms], site: int) -> torch.Tensor:
    # An added token's row comes from its adapter.
    outputs = table[ids.clamp(max=len(table) - 1)].float()
    for rows, update, weight in updates_at(terms, site):
        replacement = update.replacement
        if replacement:
            last = len(replacement.indices) - 1
            places = torch.searchsorted(replacement.indices, ids[rows]).clamp(max=last)
            is_replaced = replacement.indices[places] == ids[rows]
            outputs[rows] = torch.where(is_replaced[:, None], replacement.rows[places], outputs[rows])
        for pair in update.pairs:
            _add_expanded(outputs[rows], pair.down[ids[rows]], pair, weight)
        apply_gain_and_shift(outputs, rows, update)
    return outputs


def norm_weights(weight: torch.Tensor, terms: Sequence[Terms], site: int) -> torch.Tensor:
    """[rows, the norm's size]. A row's adapter may bring its own weight."""
    weights = weight.repeat(len(terms), 1)
    for rows, update, _ in updates_at(terms, site):
        if update.norm is not None:
            weights[rows] = update.norm
    return weights


def apply_gain_and_shift(outputs: torch.Tensor, rows: slice, update: Update) -> None:
    if update.gain_and_shift:
        gain, shift = update.gain_and_shift
        outputs[rows, : len(gain)].mul_(gain).add_(shift)


def _add_expanded(outputs: torch.Tensor, shrunk: torch.Tensor, pair: LoraPair, weight: float) -> None:
    """The second half of a LoRA pair. `shrunk` is [rows, rank]."""
    columns = slice(pair.first_output, pair.first_output + len(pair.up))
    outputs[:, columns] += weight * pair.scale * functional.linear(shrunk, pair.up).float()
