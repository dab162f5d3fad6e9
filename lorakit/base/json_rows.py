"""Splits a file of requests or examples into its rows. It is JSON Lines, or a JSON array."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO, TypeAlias

from lorakit.base.checks import as_path
from lorakit.base.errors import LorakitError, first_line

# Each row's JSON value, by its line number or its place in the array.
Rows: TypeAlias = dict[int, object]

_NEXT_VALUE = re.compile(r"\S")
# The start of an array or of an indented object. Its lines are no rows, so they cannot fail alone.
_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")


class FileRow(NamedTuple):
    number: int
    value: object
    is_line: bool  # if not, `number` is its place in an array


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


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Decodes as `decode` does, a piece at a time. "-" is standard input."""
    try:
        file = io.BytesIO(sys.stdin.buffer.read()) if str(path) == "-" else io.FileIO(as_path(path))
        with io.BufferedReader(file) as buffered:
            encoding = json.detect_encoding(buffered.peek(4)[:4])
            with io.TextIOWrapper(buffered, encoding, "surrogateescape") as text:
                yield text
    except OSError as error:
        raise LorakitError("Cannot read ", path, f": {first_line(error)}.") from None
    except UnicodeError:
        raise _not_text(path) from None


def read_rows(path: Path) -> Rows:
    return {row.number: row.value for row in iter_rows(path)}


def iter_rows(path: Path) -> Iterator[FileRow]:
    """JSON Lines are read one at a time. Any other JSON is read whole."""
    with open_text(path) as file:
        start = _through_first_line(file)
        first = next(_by_line(start), None)
        if first is None:
            return
        if isinstance(first.value, NotJson) or _is_array(first.value):
            yield from _whole_file([*start, *file], first.value, path)
        else:
            yield from _by_line(chain(start, file))


def _through_first_line(file: TextIO) -> list[str]:
    """The first line that is not blank, and those before it."""
    lines = []
    for line in file:
        lines.append(line)
        if line.strip():
            break
    return lines


def _whole_file(lines: list[str], first: object, path: Path) -> list[FileRow]:
    text = "".join(lines)
    try:
        return [FileRow(number, value, False) for number, value in enumerate(_across_lines(text), 1)]
    except (ValueError, RecursionError) as error:
        failure = error
    rows = list(_by_line(lines))
    if "\0" in text and not any(isinstance(row.value, dict) for row in rows):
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


def _by_line(lines: Iterable[str]) -> Iterator[FileRow]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield FileRow(number, _parse_line(line), True)


def _parse_line(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        return NotJson(f"{error.msg}, at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return NotJson(first_line(error))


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
