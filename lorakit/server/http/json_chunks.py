"""Writes JSON a chunk at a time. One `json.dumps` of a long reply would hold the GIL for seconds, on any thread."""

import json
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

CHUNK_CHARACTERS = 2**16

# Stands in for a long list while the rest is encoded. It is random so that no user's text can equal it.
_PLACEHOLDER = secrets.token_hex(16)


@dataclass(frozen=True)
class LazyList:
    """A JSON list whose items are made only as they are written, so that few are in memory at once."""

    items: Iterable[object]
    at_a_time: int = 64


def json_chunks(value: object, before: str = "", after: str = "") -> Iterator[str]:
    """The JSON text of `value`, in ASCII. Only the last chunk can be shorter than `CHUNK_CHARACTERS`."""
    parts = [before]
    size = 0
    for part in _parts(value):
        parts.append(part)
        size += len(part)
        if size >= CHUNK_CHARACTERS:
            yield "".join(parts)
            parts = []
            size = 0
    yield "".join(parts) + after


def _parts(value: object, with_brackets: bool = True) -> Iterator[str]:
    long_lists: list[LazyList] = []

    def set_aside_if_long(lazy: LazyList) -> object:
        items = iter(lazy.items)
        head = list(islice(items, lazy.at_a_time + 1))
        if len(head) <= lazy.at_a_time:
            return head
        long_lists.append(LazyList(chain(head, items), lazy.at_a_time))
        return _PLACEHOLDER

    text = json.dumps(value, separators=(",", ":"), default=set_aside_if_long)
    if not with_brackets:
        text = text[1:-1]
    first, *after_each_list = text.split(f'"{_PLACEHOLDER}"')
    yield first
    for lazy, following in zip(long_lists, after_each_list, strict=True):
        yield from _list_parts(lazy)
        yield following


def _list_parts(lazy: LazyList) -> Iterator[str]:
    items = iter(lazy.items)
    separator = "["
    while batch := list(islice(items, lazy.at_a_time)):
        yield separator
        yield from _parts(batch, with_brackets=False)
        separator = ","
    yield "]"
