"""Reads the small files beside a model's or an adapter's weights, within limits far above any real use."""

import json
from pathlib import Path
from typing import Any

from lorakit.base.errors import AdapterError, first_line

MAX_JSON_BYTES = 16 * 2**20


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    try:
        check_size(path, limit)
        return path.read_bytes()
    except OSError as error:
        raise AdapterError(f"{path} cannot be read: {first_line(error)}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_bytes(path))  # from bytes, so that a byte-order mark and UTF-16 read too
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{path} cannot be read as JSON ({first_line(error)}). Save it again.") from None
    if not isinstance(fields, dict):
        raise AdapterError(f"{path} holds no JSON object. Save it again.")
    return fields


def check_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise AdapterError(f"{path} has {size} bytes, over the limit of {limit // 2**20} MiB. Is it the right file?")
