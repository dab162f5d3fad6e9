"""<|tool_call_start|>[f(city="Oslo", days=2), g()]<|tool_call_end|>, as LFM2 writes it."""

import json
import re
from collections.abc import Mapping

from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.notation import Notation, Punctuation
from lorakit.text.grammars.python_notation import PYTHON, PythonNotation
from lorakit.text.grammars.values import Scalar, Value
from lorakit.text.parsers.blocks import BlockSyntax
from lorakit.text.parsers.literals import PythonReader, escaped, to_arguments
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.parsers.syntax import Function, read_name
from lorakit.text.tools import ToolSet

_OPENING = "<|tool_call_start|>"
_CLOSING = "<|tool_call_end|>"
_KEY_CHARACTER = r"[^ \t\r\n=,()]"
_KEY = re.compile(f"{_KEY_CHARACTER}*")
_OWN_MARKERS = ("<|tool_list_start|>", _OPENING)

# Some templates escape nothing, as in text='it's here'. So a quote is part of an argument's string
# if what follows it could not follow the argument.
_AFTER_INNER_QUOTE = r" ?[^ \t\r\n,)\\]"
_LOOSE_STRING = r"/Q([^Q\\]|\\(?s:.)|(Q ?)*Q ?[^ \t\r\n,)\\Q])*(Q ?)*Q/"


class _Values(PythonNotation):
    @property
    def inner(self) -> Notation:
        return PYTHON

    def terminal_of(self, scalar: Scalar, value: Value) -> str | None:
        if scalar.type == "string" and scalar.literals is None and not scalar.constraints:
            return " | ".join(_LOOSE_STRING.replace("Q", quote) for quote in "'\"")
        return super().terminal_of(scalar, value)


class _Keywords(Notation):
    punctuation = Punctuation("OPEN_CALL", "EQUALS", "COMMA", "CLOSE_CALL", empty='OPEN_CALL ")"')
    bare_key = _KEY_CHARACTER
    terminals = f"""
        {PYTHON.terminals}
        OPEN_CALL: "(" SPACE?
        CLOSE_CALL: SPACE? ")"
        EQUALS: SPACE? "=" SPACE?
    """
    _values = _Values()

    @property
    def inner(self) -> Notation:
        return self._values


class _LooseReader(PythonReader):
    def quote_ends_string(self, quote: str) -> Reading[bool]:
        following = yield from self.scanner.peek(2)
        return re.match(_AFTER_INNER_QUOTE, following) is None


class Lfm2(BlockSyntax):
    name = "LFM2"
    openings = (_OPENING,)
    markup_tokens = (_OPENING, _CLOSING)
    notation = _Keywords()

    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        calls = [f"{literal(name)} {rule}" for name, rule in arguments.items()]
        more = "(COMMA call)*" if parallel_calls else ""
        return f"""MARGIN? OPEN_ARRAY call {more} CLOSE_ARRAY MARGIN? {literal(_CLOSING)}
            call: {" | ".join(calls)}
        """

    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.expect("[")
        yield from _read_call(scanner, tool_set)
        while (yield from scanner.close(",", "]")) == ",":
            yield from _read_call(scanner, tool_set)
        yield from scanner.close(_CLOSING)

    def is_meant_by(self, prompts: str, model_width: int) -> bool:
        return "List of tools: [" in prompts or any(marker in prompts for marker in _OWN_MARKERS)

    def write_calls(self, functions: list[Function]) -> str:
        calls = []
        for function in functions:
            keywords = [f"{key}={_python(value)}" for key, value in function["arguments"].items()]
            calls.append(f"{function['name']}({', '.join(keywords)})")
        return f"{_OPENING}[{', '.join(calls)}]{_CLOSING}"


def _python(value: object) -> str:
    """The model puts a string in double quotes."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _read_call(scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
    yield from scanner.skip_space()
    name = yield from read_name(scanner, tool_set)
    yield from scanner.expect("(")
    with scanner.call(name):
        yield from _read_keywords(scanner)


def _read_keywords(scanner: Scanner) -> Reading[None]:
    write = to_arguments(scanner)
    write("{")
    is_first = True
    while True:
        yield from scanner.skip_space()
        if (yield from scanner.take(")")):
            write("}")
            return
        if not is_first:
            yield from scanner.expect(",")
            write(", ")
        is_first = False
        yield from _read_keyword(scanner)


def _read_keyword(scanner: Scanner) -> Reading[None]:
    write = to_arguments(scanner)
    yield from scanner.skip_space()
    key = yield from scanner.run(_KEY)
    if not key:
        raise MalformedError
    yield from scanner.expect("=")
    write(f'"{escaped(key)}": ')
    yield from scanner.skip_space()
    if not (yield from _LooseReader(scanner, write).string()):
        yield from PythonReader(scanner, write).value()
