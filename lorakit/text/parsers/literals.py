"""Reads a value as it comes, and writes it as JSON. A subclass reads another notation's strings."""

import json
import re
from collections.abc import Mapping
from typing import ClassVar

from lorakit.text.parsers.protocol import MoreArguments
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner, Write

_CLOSING = {"{": "}", "[": "]"}
_WORD = re.compile(r"[A-Za-z0-9.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_JSON_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')

_PLAIN_IN_PYTHON = {"'": re.compile(r"[^'\\]*"), '"': re.compile(r'[^"\\]*')}
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v"}
_CODE_POINT = re.compile(r"\\(x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4})")
_ESCAPE_LENGTHS = {"\\x": 4, "\\u": 6, "\\U": 10}


def escaped(text: str) -> str:
    """As it stands inside a string of JSON."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def to_arguments(scanner: Scanner) -> Write:
    """Adds to the arguments of the latest call."""
    return lambda text: scanner.give(MoreArguments(text))


class JsonReader:
    words: ClassVar[Mapping[str, str]] = {"true": "true", "false": "false", "null": "null"}

    def __init__(self, scanner: Scanner, write: Write) -> None:
        self.scanner = scanner
        self.write = write

    def value(self) -> Reading[None]:
        """With a stack of its own, so that depth costs nothing and cannot overflow Python's."""
        closings: list[str] = []
        while True:
            yield from self.scanner.skip_space()
            opening = yield from self.scanner.take(*_CLOSING)
            if opening:
                self.write(opening)
                closings.append(_CLOSING[opening])
            else:
                yield from self._scalar()

            is_first = bool(opening)
            while closings and (yield from self._closes(closings[-1])):
                closings.pop()
                is_first = False
            if not closings:
                return
            if not is_first:
                yield from self._punctuation(",")
            if closings[-1] == "}":
                yield from self.scanner.skip_space()
                yield from self.key()
                yield from self._punctuation(":")

    def key(self) -> Reading[None]:
        if not (yield from self.string()):
            raise MalformedError

    def string(self) -> Reading[bool]:
        """Read a string, if one comes next."""
        if not (yield from self.scanner.take('"')):
            return False
        self.write('"')
        while not (yield from self.scanner.take('"')):
            if plain := (yield from self.scanner.piece(_PLAIN)):
                self.write(plain)
            elif escape := _JSON_ESCAPE.fullmatch((yield from self._peek_escape())):
                self.write(self.scanner.advance(escape.end()))
            else:
                raise MalformedError
        self.write('"')
        return True

    def _peek_escape(self) -> Reading[str]:
        start = yield from self.scanner.peek(2)
        return (yield from self.scanner.peek(_ESCAPE_LENGTHS.get(start, 2)))

    def _scalar(self) -> Reading[None]:
        if (yield from self.string()):
            return
        word = yield from self.scanner.run(_WORD)
        if word not in self.words and not _NUMBER.fullmatch(word):
            raise MalformedError
        self.write(self.words.get(word, word))

    def _closes(self, closing: str) -> Reading[bool]:
        yield from self.scanner.skip_space()
        if not (yield from self.scanner.take(closing)):
            return False
        self.write(closing)
        return True

    def _punctuation(self, mark: str) -> Reading[None]:
        yield from self.scanner.expect(mark)
        self.write(f"{mark} ")


class PythonReader(JsonReader):
    """Reads JSON too, since templates mix the two. A string may hold a line break as it is."""

    words: ClassVar[Mapping[str, str]] = {**JsonReader.words, "True": "true", "False": "false", "None": "null"}

    def string(self) -> Reading[bool]:
        quote = yield from self.scanner.take(*_PLAIN_IN_PYTHON)
        if not quote:
            return False
        self.write('"')
        while True:
            if plain := (yield from self.scanner.piece(_PLAIN_IN_PYTHON[quote])):
                self.write(escaped(plain))
            elif not (yield from self.scanner.take(quote)):
                yield from self._escape()
            elif (yield from self.quote_ends_string(quote)):
                self.write('"')
                return True
            else:
                self.write(escaped(quote))

    def quote_ends_string(self, quote: str) -> Reading[bool]:
        yield from ()
        return True

    def _escape(self) -> Reading[None]:
        escape = yield from self._peek_escape()
        if len(escape) < 2:
            raise MalformedError
        if _JSON_ESCAPE.fullmatch(escape):
            self.write(self.scanner.advance(len(escape)))
        elif _CODE_POINT.fullmatch(escape):
            self.scanner.advance(len(escape))
            self.write(json.dumps(chr(int(escape[2:], 16)))[1:-1])
        else:  # Python keeps the backslash of an escape that it does not know
            unknown = self.scanner.advance(2)
            self.write(escaped(_PYTHON_ESCAPES.get(unknown[1], unknown)))


def as_json(text: str) -> str | None:
    """The JSON for a text that is one literal, with nothing around it."""
    pieces: list[str] = []

    def read(scanner: Scanner) -> Reading[None]:
        yield from PythonReader(scanner, pieces.append).value()
        if (yield from scanner.peek()):
            raise MalformedError

    if text != text.strip():
        return None
    scanner = Scanner(read)
    try:
        scanner.push(text)
        scanner.flush()
    except MalformedError:
        return None
    return "".join(pieces)
