"""The kinds of file that a trace is written to. Each replaces only a file of its own kind."""

import os
from dataclasses import dataclass
from pathlib import Path

from lorakit.base.checks import Checker, as_path
from lorakit.base.errors import first_line
from lorakit.base.files import refuse_other_kind
from lorakit.tracing.header import FORMAT, TraceError

_check = Checker(TraceError)


@dataclass(frozen=True)
class FileKind:
    name: str
    start: bytes  # a regular expression for how every release has begun such a file

    def check_replaceable(self, path: Path) -> None:
        refuse_other_kind(path, self.name, self.start, TraceError)

    def write(self, path: Path, text: str) -> None:
        self.check_replaceable(path)
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise cannot_write(path, error) from None


TRACE_FILE = FileKind("a trace", rb'(\xef\xbb\xbf)?\{\s*"format":\s*"%s"' % FORMAT.encode())
HTML_FILE = FileKind(
    "a trace's web page",
    rb'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    rb'<meta name="color-scheme" content="light dark"><title>Trace of ',
)
CHROME_FILE = FileKind(
    "a Chrome trace that lorakit wrote",
    rb'\{"traceEvents": \[\{"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": ',
)


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise _check.refuse("A trace's path", "a file's name", path)
    return as_path(path)


def cannot_write(path: Path, error: OSError) -> TraceError:
    return TraceError("Cannot write ", path, f": {first_line(error)}.")
