"""Ranks the candidates."""

import math
from collections.abc import Iterable
from typing import Any

from lorakit.display.findings import LOWER_IS_BETTER
from lorakit.display.wording import BASE
from lorakit.evaluation.candidates import Candidate
from lorakit.evaluation.options import EvaluationError
from lorakit.evaluation.results import RowResults
from lorakit.evaluation.statistics import Table

_ALWAYS_GIVEN = ("loss", "exact", "drift")  # as None, where they do not apply


def rank(
    candidates: list[Candidate], rows: Iterable[RowResults], figures: list[str], rank_by: str, batch_size: int
) -> tuple[list[dict[str, Any]], list[str]]:
    """A line for each candidate, the best first, and the figures that any of them has."""
    table = Table.of(rows, figures, batch_size)
    present = [name for name in figures if any(table.mean(each.name, name) is not None for each in candidates)]
    if rank_by not in present:
        raise EvaluationError(f"These rows give no {rank_by} to rank by. They give {', '.join(present)}.")

    lines = []
    for candidate in candidates:
        line: dict[str, Any] = {"name": candidate.name}
        line |= {name: table.mean(candidate.name, name) for name in figures if name in (*present, *_ALWAYS_GIVEN)}
        line |= {"worse_rows": 0, "p_value": None}
        line |= {"step": candidate.step, "run": candidate.run or None, "source": candidate.source}
        lines.append(line)
    for row in rows:
        for line in lines:
            line["worse_rows"] += row.setback(line["name"], BASE, present) is not None

    lines.sort(key=lambda line: (_badness(line, rank_by), _badness(line, "loss")))
    for line in lines[1:]:
        line["p_value"] = table.p_value(lines[0]["name"], line["name"], rank_by)
    return lines, present


def _badness(line: dict[str, Any], figure: str) -> float:
    value: float | None = line[figure]
    if value is None:
        return math.inf
    return value if figure in LOWER_IS_BETTER else -value
