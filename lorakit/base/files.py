"""Reads the small files beside a model's or an adapter's weights, and guards the files that lorakit replaces."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lorakit.base.errors import AdapterError, LorakitError, first_line

MAX_JSON_BYTES = 16 * 2**20  # far above any real use
_MARK_WITHIN_BYTES = 512


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    try:
        check_size(path, limit)
        return path.read_bytes()
    except OSError as error:
        raise AdapterError(path, f" cannot be read: {first_line(error)}.") from None


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))  # from bytes, so that a byte-order mark and UTF-16 read too
    except (ValueError, RecursionError) as error:
        raise AdapterError(path, f" cannot be read as JSON ({first_line(error)}). Save it again.") from None


def read_json(path: Path) -> dict[str, Any]:
    fields = read_json_value(path)
    if not isinstance(fields, dict):
        raise AdapterError(path, " holds no JSON object. Save it again.")
    return fields


def check_size(path: Path, limit: int) -> None:
    size = path.stat().st_size
    if size > limit:
        raise AdapterError(path, f" has {size} bytes, over the limit of {limit // 2**20} MiB. Is it the right file?")


def has_content(path: Path) -> bool:
    """Whether writing here would lose anything. An empty file, a pipe and a device have nothing to lose."""
    return path.is_file() and path.stat().st_size > 0


def refuse_other_kind(path: Path, kind: str, start: bytes, error: type[LorakitError] = LorakitError) -> None:
    """Call this before replacing a file, so that a slip in its name cannot destroy one of another kind.

    `kind` is for the message, such as "a trace". `start` is a regular expression for how such a file begins.
    """
    try:
        if not has_content(path):
            return
        with path.open("rb") as file:
            found = file.read(_MARK_WITHIN_BYTES)
    except OSError as failure:
        raise error("Cannot write ", path, f": {first_line(failure)}.") from None
    if not re.match(start, found, re.DOTALL):
        raise error(path, f" exists and is not {kind}, so it is left alone. Choose another name.")


def replace_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """A crash leaves the old file or the new one. A link stays a link, and the permissions stay."""
    path = path.resolve()
    temporary = path.with_name(f".lorakit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
