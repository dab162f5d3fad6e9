"""Reads all of the data before any of it is scored, so that a bad row costs no run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lorakit.base.errors import LorakitError
from lorakit.display.wording import counted
from lorakit.evaluation.data.cells import plain_value
from lorakit.evaluation.data.columns import ColumnNames
from lorakit.evaluation.data.examples import ColumnsError, Example, columns_of, parse_example
from lorakit.evaluation.data.tables import label_names, table_rows
from lorakit.evaluation.options import EvaluationError, EvaluationOptions
from lorakit.evaluation.spool import Spool

_MOST_NAMED = 10
_NAME_THE_COLUMNS = (
    "Say which is which, as in --column prompt=question --column completion=answer, "
    "or in Python columns={'prompt': 'question', 'completion': 'answer'}."
)
_MEND_OR_SKIP = "Mend them, or leave them out with --skip-bad-rows (in Python, skip_bad_rows=True)."


@dataclass(frozen=True)
class Row:
    index: int  # in the data, from 0
    place: str
    id: object
    example: Example
    columns: dict[str, Any]  # all of them, if a metric asks for them


@dataclass
class BadRows:
    source: str | None  # the file
    found: list[dict[str, Any]] = field(default_factory=list)
    all_lack_columns: bool = True

    @contextmanager
    def catching(self, index: int, place: str) -> Iterator[None]:
        try:
            yield
        except (LorakitError, RecursionError) as error:
            reason = str(error) if isinstance(error, LorakitError) else "It is nested too deeply."
            self.found.append({"row": index, "place": place, "reason": reason})
            self.all_lack_columns &= isinstance(error, ColumnsError)

    def check(self, good_rows: int, may_skip: bool) -> None:
        source = self.source or "The data"
        if not self.found and not good_rows:
            raise EvaluationError(source, " has no rows.")
        if not self.found or (may_skip and good_rows):
            return
        first = self.found[0]
        if not good_rows and all(row["reason"] == first["reason"] for row in self.found):
            cure = f" {_NAME_THE_COLUMNS}" if self.all_lack_columns else ""
            raise EvaluationError(
                source, f" has no row that can be scored. In {first['place']}: {first['reason']}{cure}"
            )
        lines = [f"  {row['place']}: {row['reason']}" for row in self.found[:_MOST_NAMED]]
        if len(self.found) > _MOST_NAMED:
            lines.append(f"  and {len(self.found) - _MOST_NAMED:,} more.")
        heading = f" has {counted(len(self.found), 'row')} that cannot be scored:"
        raise EvaluationError(source, "\n".join([heading, *lines, _MEND_OR_SKIP]))


@dataclass(frozen=True)
class Dataset:
    rows: Spool[Row]
    bad_rows: BadRows


def read_dataset(data: object, options: EvaluationOptions, keep_columns: bool) -> Dataset:
    names = ColumnNames(options.columns)
    labels = label_names(data, names)
    rows: Spool[Row] = Spool()
    bad_rows = BadRows(os.fspath(data) if isinstance(data, str | os.PathLike) else None)
    for index, (place, value) in enumerate(islice(table_rows(data, names), options.limit)):
        with bad_rows.catching(index, place):
            example = parse_example(value, options, labels)
            columns = columns_of(value)
            kept = plain_value(columns) if keep_columns else {}
            rows.append(Row(index, place, _id_of(names.pick(columns)), example, kept))
    bad_rows.check(len(rows), options.skip_bad_rows)
    return Dataset(rows, bad_rows)


def _id_of(cells: dict[str, Any]) -> object:
    """As JSON can hold it."""
    given = plain_value(cells.get("id"))
    return given if isinstance(given, str | int | None) else str(given)
