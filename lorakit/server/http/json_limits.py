"""Judges JSON before it is parsed, since many small values take thirty times their size in memory."""

import json
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from starlette.exceptions import HTTPException

from lorakit.server import limits

# No other thread runs during one operation on bytes, so each gets only this many.
_SLICE_BYTES = 2**20
_DEPTH_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGE)
# What parsed values take, roughly. An object is kept three times: as parsed, as validated and in its job.
_VALUE_BYTES = 32
_CONTAINER_BYTES = 512
# Far more than any setting takes. The time to convert a number grows with the square of its length.
_MOST_DIGITS = 400


def check_size(size: int) -> None:
    if size > limits.MOST_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {limits.MOST_BODY_BYTES // 2**20} MiB.")


def check_structure(body: bytes) -> int:
    """Refuses too many values and too deep a nesting. Gives about how many bytes the values will take once parsed."""
    if b"\0" in body[:4]:  # UTF-16 and UTF-32, which Python's parser would take
        raise HTTPException(400, "The body must be JSON in UTF-8.")
    commas = 0
    containers = 0
    depth = 0
    for syntax in _outside_strings(body):
        commas += syntax.count(b",")
        containers += syntax.count(b"[") + syntax.count(b"{")
        _check_count(commas + containers)
        changes = map(_DEPTH_CHANGE.__getitem__, syntax.translate(None, _NOT_BRACKETS))
        depths = list(accumulate(changes, initial=depth))
        if max(depths) > limits.MOST_NESTING:
            raise HTTPException(400, f"The body is nested more deeply than the limit of {limits.MOST_NESTING} levels.")
        depth = depths[-1]
    return commas * _VALUE_BYTES + containers * _CONTAINER_BYTES


def check_embedded(texts: Iterable[str]) -> None:
    """For the strings of a body that hold JSON themselves, which the engine will parse. It may count too many."""
    _check_count(sum(text.count(mark) for text in texts for mark in ",[{"))


def parse_json(body: bytes) -> Any:
    return json.loads(body, parse_int=_parse_integer)


def _parse_integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise HTTPException(400, f"The body holds a number of more than {_MOST_DIGITS} digits.")
    return int(digits)


def _check_count(values: int) -> None:
    if values > limits.MOST_VALUES:
        raise HTTPException(413, f"The body holds more than the limit of {limits.MOST_VALUES:,} JSON values.")


def _outside_strings(body: bytes) -> Iterator[bytes]:
    is_in_string = False
    open_escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = open_escape + body[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.replace(b'\\"', b"").split(b'"')
        first_outside = 1 if is_in_string else 0
        yield b"".join(between_quotes[first_outside::2])
        quotes = len(between_quotes) - 1
        if quotes % 2:
            is_in_string = not is_in_string
