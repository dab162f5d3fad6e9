"""Folds what a backend would do at one site into that module's weight and bias."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from lorakit.backends.protocol import Update
from lorakit.export.shards import row_slices
from lorakit.lora.base import Target


@dataclass
class Rounding:
    """Sums of squares over the merged weights, to tell how much of the adapter a narrow type blurs."""

    change: float = 0.0
    error: float = 0.0

    def add(self, before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> None:
        self.change += float(torch.dist(after, before)) ** 2
        self.error += float(torch.dist(after, after.to(dtype).float())) ** 2

    @property
    def share(self) -> float:
        return math.sqrt(self.error / self.change) if self.change else 0.0


@dataclass(frozen=True)
class MergedModule:
    target: Target
    update: Update
    rows: int  # which for a table is the adapter's number of tokens

    @property
    def changes_weight(self) -> bool:
        update = self.update
        if self.target.kind in ("norm", "fixed"):
            return update.norm is not None
        has_gain = update.gain_and_shift is not None and bool((update.gain_and_shift[0] != 1).any())
        return bool(update.replacement or update.pairs) or has_gain or self.rows != self.target.rows

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """As in files."""
        if self.target.kind == "norm":
            return (self.rows,)
        shape = (self.rows, self.target.columns)
        return shape[::-1] if self.target.transposed else shape

    def weight_parts(self, rounding: Rounding, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """As in files, and in float32. What storing them as `dtype` will cost is added to `rounding`."""
        if self.update.norm is not None:
            yield self.update.norm
        elif self.target.transposed:
            yield torch.cat(list(self._row_parts(rounding, dtype))).T
        else:
            yield from self._row_parts(rounding, dtype)

    def bias(self) -> torch.Tensor | None:
        """In float32. A module that had none gains one from `lora_bias`."""
        if self.target.kind == "embedding":
            return None
        bias = torch.zeros(0) if self.target.bias is None else self.target.bias.float()
        bias = functional.pad(bias, (0, self.rows - len(bias)))
        if self.update.gain_and_shift:
            gain, shift = self.update.gain_and_shift
            bias = bias * gain + shift
        if self.target.bias is None and not bias.any():
            return None
        return bias

    def _row_parts(self, rounding: Rounding, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        for rows in row_slices((self.rows, self.target.columns)):
            before = self._replaced(rows)
            after = self._adapted(before, rows)
            rounding.add(before, after, dtype)
            yield after

    def _replaced(self, rows: slice) -> torch.Tensor:
        """The base's rows, but for those that the adapter replaces or adds."""
        part = torch.zeros(rows.stop - rows.start, self.target.columns)
        in_base = min(rows.stop, self.target.rows) - rows.start
        if in_base > 0:
            part[:in_base] = self.target.weight(rows.start, rows.start + in_base)
        if replacement := self.update.replacement:
            is_here = (replacement.indices >= rows.start) & (replacement.indices < rows.stop)
            part[replacement.indices[is_here] - rows.start] = replacement.rows[is_here].float()
        return part

    def _adapted(self, part: torch.Tensor, rows: slice) -> torch.Tensor:
        is_embedding = self.target.kind == "embedding"
        for pair in self.update.pairs:
            left, right = (pair.down, pair.up.T) if is_embedding else (pair.up, pair.down)
            # In one layout, so that a LoRA which tied tables share gives both the same bits.
            product = left[rows].float().contiguous() @ right.float().contiguous()
            part = part + pair.scale * product
        if self.update.gain_and_shift is None:
            return part
        gain, _ = self.update.gain_and_shift
        # DoRA scales outputs, which in an embedding are columns.
        return part * gain if is_embedding else part * gain[rows, None]
