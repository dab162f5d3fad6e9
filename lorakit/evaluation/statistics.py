"""From each row's figures to each adapter's, and whether a lead is more than noise."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lorakit.evaluation.results import RowResults

Floats: TypeAlias = NDArray[np.float64]

_DRAWS = 4096
_MOST_ROWS_TO_ENUMERATE = 12  # whose signs can be flipped in as many ways as there are draws
_ROWS_AT_A_TIME = 64
_PER_TOKEN = ("loss", "drift")


@dataclass(frozen=True)
class Table:
    """One number for each row, by adapter and figure. NaN stands where a row has none."""

    columns: dict[tuple[str, str], Floats]
    batch_size: int  # 0 if every token weighs the same in the loss

    @classmethod
    def of(cls, rows: Iterable[RowResults], figures: list[str], batch_size: int) -> "Table":
        columns: dict[tuple[str, str], array[float]] = {}
        for row in rows:
            for adapter, found in row.by_adapter.items():
                for figure in (*figures, "tokens"):
                    value = found.get(figure)
                    columns.setdefault((adapter, figure), array("d")).append(np.nan if value is None else value)
        return cls({key: np.frombuffer(values) for key, values in columns.items()}, batch_size)

    def mean(self, adapter: str, figure: str) -> float | None:
        values = self.columns[adapter, figure]
        if np.isnan(values).all():
            return None
        weights = self._weights(adapter, figure)
        return float(np.nansum(values * weights) / weights.sum())

    def p_value(self, first: str, second: str, figure: str) -> float | None:
        """How often chance alone would put the two this far apart.

        A paired permutation test: if they were equally good, each row's difference could as well have the other
        sign. It assumes nothing of the distribution, so it holds for a few rows too.
        """
        if self.mean(first, figure) is None or self.mean(second, figure) is None:
            return None
        differences = self._shares(first, figure) - self._shares(second, figure)
        differences = differences[differences != 0]
        lead = abs(differences.sum()) * (1 - 1e-9)  # so that rounding breaks no tie
        count = len(differences)
        if count <= _MOST_ROWS_TO_ENUMERATE:
            signs = 1 - 2 * (np.arange(2**count)[:, None] >> np.arange(count) & 1)
            return float(np.mean(np.abs(signs @ differences) >= lead))
        generator = np.random.default_rng(0)
        totals = np.zeros(_DRAWS)
        for start in range(0, count, _ROWS_AT_A_TIME):
            some = differences[start : start + _ROWS_AT_A_TIME]
            flips = generator.integers(2, size=(_DRAWS, len(some)), dtype=np.bool_)
            totals += np.where(flips, -some, some).sum(1)
        return float(np.sum(np.abs(totals) >= lead) + 1) / (_DRAWS + 1)

    def _shares(self, adapter: str, figure: str) -> Floats:
        """Each row's part of the mean."""
        weights = self._weights(adapter, figure)
        shares: Floats = np.nan_to_num(self.columns[adapter, figure]) * weights / weights.sum()
        return shares

    def _weights(self, adapter: str, figure: str) -> Floats:
        weights = (~np.isnan(self.columns[adapter, figure])).astype(np.float64)
        if figure not in _PER_TOKEN:
            return weights
        tokens = np.nan_to_num(self.columns[adapter, "tokens"], nan=1.0)  # a label counts as one
        if figure == "loss" and self.batch_size:
            # A Trainer averages over the tokens of each batch, and then over the batches by their rows.
            batches = np.arange(len(tokens)) // self.batch_size
            tokens = tokens * (np.bincount(batches) / np.bincount(batches, tokens))[batches]
        return weights * tokens
