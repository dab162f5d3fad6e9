"""The rows of whatever holds the data: a file, a list, a DataFrame or a dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from lorakit.base.checks import as_path
from lorakit.base.errors import Detail, first_line
from lorakit.base.json_rows import iter_rows
from lorakit.evaluation.data.columns import ColumnNames
from lorakit.evaluation.data.delimited import delimited_rows
from lorakit.evaluation.options import EvaluationError

_PARQUET_BATCH_ROWS = 64  # few, since a row may hold images
_PARQUET_BUFFER_BYTES = 2**20
# In these, `datasets` gives each row as a table of its own.
_TABLE_FORMATS = ("pandas", "arrow", "polars")
_SAVE_AS = "Give a JSON Lines, JSON, CSV or Parquet file."


class TableRow(NamedTuple):
    place: str  # as a message names it, such as "line 3"
    value: object


def table_rows(data: Any, names: ColumnNames) -> Iterator[TableRow]:
    if isinstance(data, str | os.PathLike):
        return _file_rows(as_path(data), names)
    if hasattr(data, "itertuples"):  # pandas, whose rows people know by their index
        return _frame_rows(data)
    return _numbered(_records(data), start=0)


def label_names(data: object, names: ColumnNames) -> list[str]:
    """`datasets` stores a class as a number, and its name beside the table."""
    features = getattr(data, "features", None)
    if not isinstance(features, Mapping):
        return []
    return list(getattr(names.pick(features).get("label"), "names", []))


def _numbered(records: Iterable[object], start: int) -> Iterator[TableRow]:
    for number, record in enumerate(records, start):
        yield TableRow(f"row {number}", record)


def _frame_rows(frame: Any) -> Iterator[TableRow]:
    columns = list(frame.columns)
    is_missing = frame.isna().to_numpy()
    for (index, *cells), gaps in zip(frame.itertuples(name=None), is_missing, strict=True):
        filled = [None if is_gap else cell for cell, is_gap in zip(cells, gaps, strict=True)]
        yield TableRow(f"row {index}", dict(zip(columns, filled, strict=True)))


def _records(data: Any) -> Iterable[object]:
    if hasattr(data, "with_format") and getattr(data, "format", {}).get("type") in _TABLE_FORMATS:
        data = data.with_format(None)
    if hasattr(data, "to_batches"):  # an Arrow table
        return chain.from_iterable(batch.to_pylist() for batch in data.to_batches())
    if hasattr(data, "iter_rows"):  # Polars
        rows: Iterable[object] = data.iter_rows(named=True)
        return rows
    if isinstance(data, Mapping):
        return _rows_of_mapping(data)
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        kind = type(data).__name__
        raise EvaluationError(f"data must be a file's path, a list of rows, a DataFrame or a dataset, not a {kind}.")
    return data


def _rows_of_mapping(data: Mapping[str, Any]) -> Iterable[object]:
    splits = [name for name, value in data.items() if hasattr(value, "features")]
    if len(splits) > 1:
        raise EvaluationError(f"The dataset has the splits {', '.join(splits)}. Give one, as in data[{splits[-1]!r}].")
    if splits:
        return _records(data[splits[0]])
    return _unpack(data)


def _unpack(table: Mapping[str, Any]) -> Iterable[object]:
    """The rows of an object that holds a whole table. Any other object is one row."""
    match table:
        case {"columns": list(columns), "data": list(rows)}:  # pandas' "split"
            return [dict(zip(columns, row, strict=False)) if isinstance(row, list) else row for row in rows]
        case {"data": [dict(), *_] as rows}:  # pandas' "table", and many APIs
            return list(rows)
    values = list(table.values())
    if values and all(isinstance(value, Mapping) for value in values):
        if all(str(key).isdecimal() for key in table):  # pandas' "index"
            return values
        keys = dict.fromkeys(chain.from_iterable(values))  # its default, "columns"
        return [{column: cells.get(key) for column, cells in table.items()} for key in keys]
    if values and all(map(_is_column, values)):
        if len(set(map(len, values))) > 1:
            lengths = ", ".join(f"{column} has {len(cells)}" for column, cells in table.items())
            raise EvaluationError(f"The columns differ in length: {lengths}.")
        return (dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True))
    return [table]


def _is_column(value: Any) -> bool:
    """A list of messages is one cell."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        return False
    return not any(isinstance(cell, Mapping) for cell in islice(value, 1))


def _file_rows(path: Path, names: ColumnNames) -> Iterator[TableRow]:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise EvaluationError(path, f" is a folder. {_SAVE_AS}")
    if suffix in (".xlsx", ".xls", ".ods", ".arrow", ".gz", ".zip"):
        raise EvaluationError(path, f" cannot be read as it is. {_SAVE_AS}")
    if suffix in (".parquet", ".pq"):
        return _numbered(_parquet_records(path), start=0)
    if suffix in (".csv", ".tsv", ".txt"):
        return (TableRow(f"line {line}", row) for line, row in delimited_rows(path, names))
    return _json_rows(path)


def _json_rows(path: Path) -> Iterator[TableRow]:
    rows = iter_rows(path)
    start = list(islice(rows, 2))
    if len(start) == 1 and isinstance(table := start[0].value, dict):
        unpacked = _unpack(table) if "input_ids" not in table else [table]
        if unpacked != [table]:
            yield from _numbered(unpacked, start=0)
            return
    for row in chain(start, rows):
        noun = "line" if row.is_line else "item"
        yield TableRow(f"{noun} {row.number}", row.value)


def _parquet_records(path: Path) -> Iterator[object]:
    import pyarrow
    from pyarrow import parquet

    try:
        # Opened here, since pyarrow would take some names for addresses.
        with path.open("rb") as file:
            table = parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS):
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise EvaluationError("Cannot read ", path, " as Parquet: ", Detail(first_line(error)), ".") from None
