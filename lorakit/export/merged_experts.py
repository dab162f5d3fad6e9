"""Folds an adapter into a stack of experts, in whichever layout the base's files have them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from lorakit.backends.protocol import Update
from lorakit.export.merged_module import Rounding
from lorakit.lora.base import Stack
from lorakit.lora.experts.targets import folded


@dataclass(frozen=True)
class MergedStack:
    stack: Stack
    updates: Mapping[int, Update]  # by site

    def stacked_parts(self, transposed: bool, rounding: Rounding, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Of the 3-D tensor, an expert at a time."""
        for expert in range(len(self.stack.experts)):
            before, after = self._matrices(expert)
            rounding.add(before, after, dtype)
            yield after.T if transposed else after

    def module_parts(self, expert: int, name: str, rounding: Rounding, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Of one of an expert's modules."""
        target = self.stack.experts[expert][name]
        before, after = (matrix.narrow(0, target.first_row, target.rows) for matrix in self._matrices(expert))
        rounding.add(before, after, dtype)
        yield after

    def bias(self, stored: torch.Tensor) -> torch.Tensor:
        """From the base's [experts, outputs]."""
        merged = stored.to(torch.float32, copy=True)
        for bias, site in zip(merged, self.stack.sites, strict=True):
            if gain_and_shift := self.updates.get(site, Update()).gain_and_shift:
                gain, shift = gain_and_shift
                bias[: len(gain)].mul_(gain).add_(shift)
        return merged

    def _matrices(self, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Before and after."""
        targets = list(self.stack.experts[expert].values())
        before = torch.cat([target.weight(0, target.rows) for target in targets])
        after, _ = folded(before, None, self.updates.get(targets[0].site, Update()))
        return before, after
