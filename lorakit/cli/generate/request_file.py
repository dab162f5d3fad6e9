"""Splits a file of requests into its rows. It is JSON Lines, or a JSON array."""

import io
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from lorakit.base.checks import as_path
from lorakit.base.errors import LorakitError, first_line

# Each row's JSON value, by its line number or its place in the array.
Rows: TypeAlias = dict[int, object]

_NEXT_VALUE = re.compile(r"\S")
# The start of an array or of an indented object. Its lines are no rows, so they cannot fail alone.
_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")


@dataclass(frozen=True)
class NotJson:
    """Stands for a line that cannot be read, so that it fails alone."""

    reason: str


def decode(data: bytes, name: object) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it. A bad byte in UTF-8 fails only the request that it is in."""
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError:
        raise _not_text(name) from None


def read_rows(path: Path) -> Rows:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else as_path(path).read_bytes()
    except OSError as error:
        raise LorakitError("Cannot read ", path, f": {first_line(error)}.") from None
    text = decode(data, path)
    rows = _by_line(text)
    first = next(iter(rows.values()), None)
    if not isinstance(first, NotJson) and not _is_array(first):
        return rows

    try:
        return dict(enumerate(_across_lines(text), 1))
    except (ValueError, RecursionError) as error:
        failure = error
    if "\0" in text and not any(isinstance(row, dict) for row in rows.values()):
        raise _not_text(path)
    if isinstance(first, NotJson) and _SPANS_LINES.match(text):
        raise LorakitError(path, f" is not valid JSON: {first_line(failure)}.")
    return rows


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and _is_message(value[0])


def _is_message(fields: dict[str, object]) -> bool:
    return "role" in fields and "content" in fields


def _is_array(value: object) -> bool:
    """Of rows, as opposed to one row's messages."""
    return isinstance(value, list) and not is_conversation(value)


def _by_line(text: str) -> Rows:
    rows: Rows = {}
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            rows[number] = json.loads(line)
        except json.JSONDecodeError as error:
            rows[number] = NotJson(f"{error.msg}, at column {error.colno}")
        except (ValueError, RecursionError) as error:
            rows[number] = NotJson(first_line(error))
    return rows


def _across_lines(text: str) -> Iterator[object]:
    """The rows of an array, or of objects that are indented over several lines.

    There may be several arrays, since `datasets` writes one for each batch.
    """
    decoder = json.JSONDecoder()
    position = 0
    while start := _NEXT_VALUE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        if isinstance(value, list) and _is_array(value):
            yield from value
        else:
            yield value


def _not_text(name: object) -> LorakitError:
    return LorakitError(name, " is not UTF-8 or UTF-16 text. For Parquet or Arrow, save the rows with `to_json`.")
