"""Lets a parser be written as if it had the whole answer, though the text comes in pieces.

A parser is a generator that reads from a `Scanner`, and yields wherever it needs more text. So its
result cannot depend on where the text was cut, and nothing is read twice.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

from lorakit.text.parsers.protocol import BrokenCall, Part, ToolCall

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Write = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")
_ANYTHING = re.compile(r".*", re.DOTALL)


class MalformedError(Exception):
    """The markup does not go on as it should, or the answer ends in it."""


class Scanner:
    """An `OutputParser`. Text that has been read is *held* until a part stands for it."""

    def __init__(self, read_answer: Callable[["Scanner"], Reading[None]]) -> None:
        self._text = ""
        self._place = 0
        self._has_ended = False
        self._held: list[str] = []
        self._open_call: list[str] | None = None  # the text that its parts so far stand for
        self._parts: list[Part] = []
        self._reading = read_answer(self)

    def push(self, text: str) -> list[Part]:
        self._text = self._text[self._place :] + text
        self._place = 0
        with suppress(StopIteration):
            next(self._reading)
        parts = self._parts
        self._parts = []
        return parts

    def flush(self) -> list[Part]:
        self._has_ended = True
        return self.push("")

    def give(self, part: Part) -> None:
        """Give out a part that stands for all the held text."""
        self._parts.append(part)
        if self._open_call is not None:
            self._open_call += self._held
        self.drop_held()

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Give out a call, whose arguments are read in the block. If that fails, so does the call."""
        written: list[str] = []
        self._open_call = written
        self.give(ToolCall(name))
        try:
            yield
        except MalformedError:
            self.give(BrokenCall("".join(written) + self.held()))
            raise
        finally:
            self._open_call = None

    def give_held_as_text(self) -> None:
        if text := self.held():
            self.give(text)

    def drop_held(self) -> None:
        self._held.clear()

    def mark(self) -> int:
        return len(self._held)

    def held(self, since_mark: int = 0) -> str:
        return "".join(self._held[since_mark:])

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end of the answer."""
        while len(self._text) - self._place < count and not self._has_ended:
            yield
        return self._text[self._place : self._place + count]

    def advance(self, count: int) -> str:
        """Read characters that have been peeked at."""
        text = self._text[self._place : self._place + count]
        self._place += len(text)
        self._held.append(text)
        return text

    def take(self, *markers: str) -> Reading[str]:
        """Read whichever marker comes next, or give "" if none does."""
        while True:
            for marker in markers:
                if self._text.startswith(marker, self._place):
                    return self.advance(len(marker))
            if self._has_ended or not self._ends_in_start_of(markers):
                return ""
            yield

    def expect(self, *markers: str) -> Reading[None]:
        """Read all these markers, each after any white space."""
        for marker in markers:
            yield from self.skip_space()
            if not (yield from self.take(marker)):
                raise MalformedError

    def close(self, *markers: str) -> Reading[str]:
        """Read one of the markers that may follow a whole call. It says nothing, even if cut off."""
        yield from self.skip_space()
        marker = yield from self.take(*markers)
        if marker:
            self.drop_held()
            return marker
        if self._ends_in_start_of(markers):
            self._place = len(self._text)
            self.drop_held()
        raise MalformedError

    def piece(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read as much of a run as has come. `characters` is a class with a star."""
        yield from self.peek()
        found = characters.match(self._text, self._place)
        assert found is not None
        return self.advance(found.end() - self._place)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a whole run."""
        pieces = []
        while piece := (yield from self.piece(characters)):
            pieces.append(piece)
        return "".join(pieces)

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE)

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Write the text before the first marker, and read that. Gives "" if the answer ends first."""
        any_marker, marker_start = _patterns_of(markers)
        while True:
            found = any_marker.search(self._text, self._place)
            stop = found
            if not found and not self._has_ended:
                stop = marker_start.search(self._text, self._place)
            end = stop.start() if stop else len(self._text)
            if end > self._place:
                write(self.advance(end - self._place))
            if found:
                return self.advance(len(found[0]))
            if self._has_ended:
                return ""
            yield

    def text_until(self, *markers: str) -> Reading[str]:
        """The same, for text that is the reader's. What is held goes before it."""
        self.give_held_as_text()
        return (yield from self.until(markers, self.give))

    def rest_as_text(self) -> Reading[None]:
        self.give_held_as_text()
        while piece := (yield from self.piece(_ANYTHING)):
            self.give(piece)

    def _ends_in_start_of(self, markers: Iterable[str]) -> bool:
        left = len(self._text) - self._place
        return any(left < len(marker) and marker.startswith(self._text[self._place :]) for marker in markers)


@cache
def _patterns_of(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One that finds a marker, and one that finds the start of a marker at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    any_marker = "|".join(map(re.escape, markers))
    any_start = "|".join(map(re.escape, sorted(starts)))
    return re.compile(any_marker), re.compile(rf"(?:{any_start})\Z")
