"""Reads a trace file line by line, and says what is wrong with one that it cannot read."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from lorakit.base.errors import first_line
from lorakit.base.events import EVENT_TYPES, Event
from lorakit.tracing.header import MARK, VERSION, Header, TraceError
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent
from lorakit.tracing.vocabulary import Vocabulary
from lorakit.tracing.wording import counted

_LONGEST_HEADER = 65536
# Beyond any time or count, and small enough for arithmetic in floats. NaN fails the test too.
_LARGEST_NUMBER = 1e18
_PIECES = TypeAdapter(dict[int, str | list[int]])


class TraceReader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.vocabulary = Vocabulary()
        self.notes: list[str] = []
        self._path = path
        self._file = file
        self._unknown_kinds: Counter[str] = Counter()
        self.header, self.dropped = self._read_header()
        redacted = {} if self.header.text else {"admit": RedactedAdmitEvent, "finish": RedactedFinishEvent}
        self._parsers = {kind: TypeAdapter[Event](shape) for kind, shape in (EVENT_TYPES | redacted).items()}

    def events(self) -> Iterator[Event]:
        for number, line in enumerate(self._file, start=2):
            try:
                if line.strip() and (event := self._parse(line)):
                    yield event
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise self._damaged(number, error) from None
                self.notes.append("The file ends in the middle of a line: its writer was cut off, or is still at work.")
        for kind, count in self._unknown_kinds.items():
            self.notes.append(f"Skipped {counted(count, 'event')} of the kind {kind!r}, which needs a newer lorakit.")

    def _read_header(self) -> tuple[Header, int]:
        line = self._file.readline(_LONGEST_HEADER)
        if not line:
            raise TraceError(f"{self._path} is empty: nothing was traced into it.")
        if MARK not in line:
            raise TraceError(f"{self._path} is not a lorakit trace. `--trace FILE` and `engine.trace(path)` write one.")
        try:
            record = _checked(json.loads(line))
            version = record.get("version")
            if isinstance(version, int) and version > VERSION:
                raise TraceError(
                    f"{self._path} has trace format {version}, and this lorakit reads up to {VERSION}. Upgrade lorakit."
                )
            header = TypeAdapter(Header).validate_python(record)
            if version != VERSION or header.block_tokens < 1:
                raise ValueError("its version or block size is wrong")
            return header, TypeAdapter(NonNegativeInt).validate_python(record.get("dropped", 0))
        except (ValueError, RecursionError) as error:
            raise self._damaged(1, error) from None

    def _parse(self, line: bytes) -> Event | None:
        record = _checked(json.loads(line))
        if "vocabulary" in record:
            for token, piece in _PIECES.validate_python(record["vocabulary"]).items():
                self.vocabulary.pieces[token] = piece.encode() if isinstance(piece, str) else bytes(piece)
            return None
        if not isinstance(kind := record.get("kind"), str):
            raise ValueError("it names no kind of event")
        if kind not in self._parsers:
            self._unknown_kinds[kind] += 1
            return None
        return self._parsers[kind].validate_json(line, strict=True)

    def _damaged(self, number: int, error: Exception) -> TraceError:
        reason = "it is not JSON" if isinstance(error, json.JSONDecodeError | UnicodeError) else first_line(error)
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            reason = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        cure = " Delete that line to read the rest." if number > 1 else ""
        return TraceError(f"{self._path} is damaged at line {number} ({reason}).{cure}")


def _checked(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    for name, value in record.items():
        if isinstance(value, int | float) and not abs(value) < _LARGEST_NUMBER:
            raise ValueError(f"{name} is out of range")
    return record
