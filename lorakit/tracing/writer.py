"""Writes a trace as JSON Lines. Each line is flushed at once, so a crash loses at most one."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lorakit.base.events import Event, as_row
from lorakit.tracing.files import TRACE_FILE, cannot_write
from lorakit.tracing.header import FORMAT, VERSION, Header
from lorakit.tracing.vocabulary import Vocabulary

_encode = json.JSONEncoder(separators=(",", ":")).encode


class TraceWriter:
    def __init__(
        self,
        path: Path,
        header: Header,
        vocabulary: Vocabulary,
        dropped: int = 0,
    ) -> None:
        TRACE_FILE.check_replaceable(path)
        self._path = path
        self._vocabulary = vocabulary
        self._written_tokens: set[int] = set()
        try:
            self._file = path.open("w", encoding="utf-8")
        except OSError as error:
            raise cannot_write(path, error) from None
        self._write_line(
            {"format": FORMAT, "version": VERSION, **asdict(header), "dropped": dropped},
        )

    def write(self, event: Event) -> None:
        row = as_row(event)
        tokens = row.get("prompt_token_ids") or row.get("token_ids")
        if tokens:
            self._write_vocabulary(tokens)
        self._write_line(row)

    def close(self) -> None:
        with suppress(OSError):  # only a line whose failure has been reported can still be waiting
            self._file.close()

    def _write_vocabulary(self, tokens: tuple[int, ...]) -> None:
        """The text of each token goes in once, so that reading needs no tokenizer."""
        new_tokens = sorted(set(tokens) - self._written_tokens)
        if new_tokens:
            pieces = {token: _as_json(self._vocabulary.piece(token)) for token in new_tokens}
            self._write_line({"vocabulary": pieces})
            self._written_tokens.update(new_tokens)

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
