"""<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>, as Gemma 4 writes it.

Keys have no quotes, and a string stands as it is between two marks.
"""

import re
from collections.abc import Mapping

from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.notation import Notation, Punctuation, with_python_words
from lorakit.text.grammars.raw_strings import ended_by, raw_string
from lorakit.text.grammars.values import Scalar, Value
from lorakit.text.parsers.blocks import BlockSyntax
from lorakit.text.parsers.literals import JsonReader, PythonReader, escaped, to_arguments
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.parsers.syntax import read_name
from lorakit.text.tools import ToolSet

_CLOSING = "<tool_call|>"
_QUOTE = '<|"|>'
_KEY_CHARACTER = r"[^:{}<\n]"
_KEY = re.compile(f"{_KEY_CHARACTER}*")


class _GemmaNotation(Notation):
    bare_key = _KEY_CHARACTER
    punctuation = Punctuation(colon="AFTER_KEY")
    terminals = 'AFTER_KEY: ":" SPACE?'  # white space before it would be part of the key

    def terminal_of(self, scalar: Scalar, value: Value) -> str | None:
        if scalar.type != "string":
            return with_python_words(scalar)
        return f"{literal(_QUOTE)} {ended_by(raw_string(scalar), (_QUOTE,))}"


class _GemmaReader(JsonReader):
    words = PythonReader.words

    def key(self) -> Reading[None]:
        key = yield from self.scanner.run(_KEY)
        if not key:
            raise MalformedError
        self.write(f'"{escaped(key)}"')

    def string(self) -> Reading[bool]:
        if not (yield from self.scanner.take(_QUOTE)):
            return False
        self.write('"')
        if not (yield from self.scanner.until((_QUOTE,), lambda text: self.write(escaped(text)))):
            raise MalformedError
        self.write('"')
        return True


class Gemma4(BlockSyntax):
    name = "Gemma 4"
    openings = ("<|tool_call>",)
    markup_tokens = (*openings, _CLOSING, _QUOTE)
    notation = _GemmaNotation()

    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        calls = [f"{literal(name)} {rule}" for name, rule in arguments.items()]
        return f'MARGIN? "call:" ({" | ".join(calls)}) MARGIN? {literal(_CLOSING)}'

    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.expect("call:")
        name = yield from read_name(scanner, tool_set)
        if (yield from scanner.peek()) != "{":
            raise MalformedError
        with scanner.call(name):
            yield from _GemmaReader(scanner, to_arguments(scanner)).value()
        yield from scanner.close(_CLOSING)
