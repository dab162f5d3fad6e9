"""Reads a trace file line by line, and says what is wrong with one that it cannot read."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from lorakit.base.errors import first_line
from lorakit.base.events import EVENT_TYPES, Event
from lorakit.display.wording import counted
from lorakit.tracing.header import FORMAT, VERSION, Header, TraceError
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent
from lorakit.tracing.vocabulary import Vocabulary

_LONGEST_HEADER = 65536
# Beyond any time or count, and small enough for arithmetic in floats.
_LARGEST_NUMBER = 1e18
_PIECES = TypeAdapter(dict[int, str | list[int]])
_CUT_SHORT = "The file ends in the middle of a line: its writer was cut off, or is still at work."


class TraceReader:
    """`vocabulary` and `notes` fill up while `events` is read."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.vocabulary = Vocabulary()
        self.notes: list[str] = []
        self._path = path
        self._file = file
        self._unknown_kinds: Counter[str] = Counter()
        self.header, self.dropped = self._read_header()
        event_types = dict(EVENT_TYPES)
        if not self.header.text:
            event_types.update(admit=RedactedAdmitEvent, finish=RedactedFinishEvent)
        self._parsers = {kind: TypeAdapter[Event](each) for kind, each in event_types.items()}

    def events(self) -> Iterator[Event]:
        for number, line in enumerate(self._file, start=2):
            try:
                event = self._parse_line(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise self._damaged(number, error) from None
                self.notes.append(_CUT_SHORT)
                continue
            if event:
                yield event
        for kind, count in self._unknown_kinds.items():
            skipped = counted(count, "event")
            self.notes.append(
                f"Skipped {skipped} of the kind {kind!r}, which needs a newer lorakit.",
            )

    def _read_header(self) -> tuple[Header, int]:
        """Also gives the number of events that were dropped before the file was saved."""
        line = self._file.readline(_LONGEST_HEADER)
        if not line:
            raise TraceError(self._path, " is empty: nothing was traced into it.")
        if f'"{FORMAT}"'.encode() not in line:
            cure = "`--trace FILE` and `engine.trace(path)` write one."
            raise TraceError(self._path, f" is not a lorakit trace. {cure}")
        try:
            record = _parse_record(line)
            version = record.get("version")
            if isinstance(version, int) and version > VERSION:
                raise TraceError(
                    self._path,
                    f" has trace format {version}, and this lorakit reads up to {VERSION}.",
                    " Upgrade lorakit.",
                )
            header = TypeAdapter(Header).validate_python(record)
            if version not in range(1, VERSION + 1) or header.block_tokens < 1:
                raise ValueError("its version or block size is wrong")
            dropped = TypeAdapter(NonNegativeInt).validate_python(record.get("dropped", 0))
        except (ValueError, RecursionError) as error:
            raise self._damaged(1, error) from None
        return header, dropped

    def _parse_line(self, line: bytes) -> Event | None:
        if not line.strip():
            return None
        record = _parse_record(line)
        if "vocabulary" in record:
            self._add_pieces(record["vocabulary"])
            return None
        kind = record.get("kind")
        if not isinstance(kind, str):
            raise ValueError("it names no kind of event")
        if kind not in self._parsers:
            self._unknown_kinds[kind] += 1
            return None
        return self._parsers[kind].validate_json(line, strict=True)

    def _add_pieces(self, pieces: object) -> None:
        for token, piece in _PIECES.validate_python(pieces).items():
            as_bytes = piece.encode() if isinstance(piece, str) else bytes(piece)
            self.vocabulary.pieces[token] = as_bytes

    def _damaged(self, line_number: int, error: Exception) -> TraceError:
        cure = " Delete that line to read the rest." if line_number > 1 else ""
        reason = _reason(error)
        return TraceError(self._path, f" is damaged at line {line_number} ({reason}).{cure}")


def _parse_record(line: bytes) -> dict[str, Any]:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    for name, value in record.items():
        if isinstance(value, int | float) and not abs(value) < _LARGEST_NUMBER:  # NaN fails too
            raise ValueError(f"{name} is out of range")
    return record


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | UnicodeError):
        return "it is not JSON"
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        return f"{field}: {problem['msg']}"
    return first_line(error)
