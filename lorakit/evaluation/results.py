"""Every adapter's figures for one row, and which rows got worse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from lorakit.display.findings import LOWER_IS_BETTER
from lorakit.evaluation.data.dataset import Row

# A smaller rise is within what another machine's rounding could give.
_LEAST_RISE_IN_LOSS = 1e-3
# This one compares with the base already.
_NOT_OUTCOMES = (*LOWER_IS_BETTER, "reward_accuracy")


@dataclass(frozen=True)
class RowResults:
    row: int  # in the data, from 0
    place: str
    id: object
    prompt: str
    expected: str
    by_adapter: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, row: Row, expected: str) -> Self:
        return cls(row.index, row.place, row.id, row.example.question, expected)

    def flat(self, adapter: str) -> dict[str, Any]:
        return {"adapter": adapter, **self._shared(), **self.by_adapter[adapter]}

    def side_by_side(self, adapter: str, than: str) -> dict[str, Any]:
        before = {"adapter": than, **self.by_adapter[than]}
        after = {"adapter": adapter, **self.by_adapter[adapter]}
        return {**self._shared(), "before": before, "after": after}

    def setback(self, adapter: str, than: str, figures: list[str]) -> tuple[float, float] | None:
        """How much worse it is, or None. A wrong answer counts first, and the loss only where the outcome is equal."""
        before = self.by_adapter[than]
        after = self.by_adapter[adapter]
        shared = [name for name in figures if before.get(name) is not None and after.get(name) is not None]
        drop = sum(before[name] - after[name] for name in shared if name not in _NOT_OUTCOMES)
        rise = after["loss"] - before["loss"] if "loss" in shared else 0.0
        if drop > 0 or (drop == 0 and rise > _LEAST_RISE_IN_LOSS):
            return drop, rise
        return None

    def _shared(self) -> dict[str, Any]:
        return {"row": self.row, "place": self.place, "id": self.id, "prompt": self.prompt, "expected": self.expected}


def worse_rows(
    rows: Iterable[RowResults], adapter: str, than: str, figures: list[str]
) -> Iterator[tuple[tuple[float, float], RowResults]]:
    for row in rows:
        if setback := row.setback(adapter, than, figures):
            yield setback, row
