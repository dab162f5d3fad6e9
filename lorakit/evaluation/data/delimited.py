"""Reads CSV and TSV files, as spreadsheets and pandas save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from lorakit.base.checks import LARGEST_COUNT
from lorakit.base.errors import first_line
from lorakit.base.json_rows import open_text
from lorakit.evaluation.data.columns import ColumnNames
from lorakit.evaluation.options import EvaluationError

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r"sep=([^\w\n\"])")
_MOST_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class BrokenRow:
    """Stands for a row whose cells do not fit the header, so that it fails alone."""

    reason: str


@dataclass(frozen=True)
class _Header:
    line: int  # from 0
    delimiter: str
    columns: list[str]
    is_spaced: bool  # typed with a space after each delimiter


def delimited_rows(path: Path, names: ColumnNames) -> Iterator[tuple[int, object]]:
    """Each row with the number of the line on which it starts. An empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_COUNT))  # a prompt can exceed the default
    with open_text(path) as file:
        start = list(islice(file, _MOST_LINES_ABOVE_HEADER))
        header = _find_header(start, names)
        if header is None:
            return
        _refuse_repeated_columns(header, names, path)
        lines = chain(start[header.line + 1 :], file)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
        line = first = header.line + 2
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, _row(header, cells)
                line = first + reader.line_num
        except csv.Error as error:  # the rows after it cannot be told apart
            cure = 'Inside a quoted cell, write each " twice.'
            raise EvaluationError(
                path, f", line {line}: the quotes do not pair up ({first_line(error)}). {cure}"
            ) from None


def _find_header(lines: list[str], names: ColumnNames) -> _Header | None:
    """The first line that names the columns of a form, since a title may stand above it.

    If there is none, the first line that has several cells, so that the error can list them.
    """
    headers = []
    delimiters = _DELIMITERS
    for number, line in enumerate(lines):
        if stated := _EXCEL_DELIMITER.match(line):
            delimiters = stated[1]
        elif line.strip() and "\0" not in line:
            readings = [_as_header(number, line, delimiter) for delimiter in delimiters]
            headers.append(max(readings, key=lambda header: (_fits(header, names), len(header.columns))))
    fitting = (header for header in headers if _fits(header, names))
    several = (header for header in headers if len(list(filter(None, header.columns))) > 1)
    return next(chain(fitting, several, headers), None)


def _as_header(number: int, line: str, delimiter: str) -> _Header:
    (columns,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    is_spaced = line.count(delimiter + " ") == len(columns) - 1 > 0
    return _Header(number, delimiter, [column.strip() for column in columns], is_spaced)


def _fits(header: _Header, names: ColumnNames) -> bool:
    return bool(names.forms(names.pick(dict.fromkeys(header.columns))))


def _refuse_repeated_columns(header: _Header, names: ColumnNames, path: Path) -> None:
    for column, count in Counter(map(str.casefold, header.columns)).items():
        if count > 1 and names.pick({column: None}):
            raise EvaluationError(path, f" has {count} columns named {column!r}. Keep one.")


def _row(header: _Header, cells: list[str]) -> object:
    width = len(header.columns)
    while not header.columns[width - 1] and width > 1:  # a spreadsheet's empty columns
        width -= 1
    if any(cells[width:]):
        return BrokenRow(
            f"It has {len(cells)} cells, and the header has {width}. "
            f"Put quotes around a cell that holds {header.delimiter!r}."
        )
    if cells == header.columns:
        return BrokenRow("It repeats the header. Were two files joined?")
    row: dict[str, str | None] = dict.fromkeys(header.columns[:width])
    for column, cell in zip(header.columns[:width], cells, strict=False):
        row[column] = cell or None
    return row
