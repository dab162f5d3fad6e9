"""Writes a trace as JSON Lines. Each line goes to the system at once, so a crash loses at most one."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lorakit.base.errors import first_line
from lorakit.base.events import Event
from lorakit.tracing.exports import row_of
from lorakit.tracing.header import FORMAT, MARK, VERSION, Header, TraceError
from lorakit.tracing.vocabulary import Vocabulary

_encode = json.JSONEncoder(separators=(",", ":")).encode


def refuse_other_file(path: Path) -> None:
    """An older trace may be replaced, and nothing else."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(64)
            if start and MARK not in start:
                raise TraceError(f"{path} exists and is not a trace, so it is left alone. Choose another name.")
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> TraceError:
    return TraceError(f"Cannot write {path}: {first_line(error)}.")


class TraceWriter:
    def __init__(self, path: Path, header: Header, vocabulary: Vocabulary, dropped: int = 0) -> None:
        refuse_other_file(path)
        self._path = path
        self._vocabulary = vocabulary
        self._spelled: set[int] = set()
        try:
            self._file = path.open("w", encoding="utf-8")
        except OSError as error:
            raise cannot_write(path, error) from None
        self._write_line({"format": FORMAT, "version": VERSION, **asdict(header), "dropped": dropped})

    def write(self, event: Event) -> None:
        row = row_of(event)
        # The text of each token goes in once, so that reading needs no tokenizer.
        tokens = row.get("prompt_token_ids") or row.get("token_ids")
        if tokens and (new := {*tokens} - self._spelled):
            self._write_line({"vocabulary": {token: _as_json(self._vocabulary.piece(token)) for token in sorted(new)}})
            self._spelled |= new
        self._write_line(row)

    def close(self) -> None:
        with suppress(OSError):  # only a line whose failure has been reported can still be waiting
            self._file.close()

    def _write_line(self, record: dict[str, Any]) -> None:
        try:
            self._file.write(_encode(record) + "\n")
            self._file.flush()
        except OSError as error:
            self.close()
            raise cannot_write(self._path, error) from None


def _as_json(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
