"""Calls that are written in JSON: their arguments alone, an object for each, or a list of those."""

import json
import re
from collections.abc import Mapping
from itertools import permutations

from lorakit.text.grammars.lark import EMPTY_ARRAY, literal, quoted
from lorakit.text.parsers.blocks import BlockSyntax
from lorakit.text.parsers.literals import JsonReader
from lorakit.text.parsers.protocol import MoreArguments, ToolCall
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.parsers.syntax import Function, read_name
from lorakit.text.tools import ToolSet

_WORD = re.compile(r"[\w-]*", re.ASCII)
CALL_ID = "/[A-Za-z0-9_-]{1,40}/"


def read_json_call(scanner: Scanner, name: str) -> Reading[None]:
    """Give out a call whose arguments come next. They stay as the model wrote them."""

    def pass_on(_: str) -> None:
        scanner.give(MoreArguments(scanner.held()))

    yield from _find_arguments(scanner)
    with scanner.call(name):
        yield from JsonReader(scanner, pass_on).value()


def read_call_object(
    scanner: Scanner, tool_set: ToolSet, arguments_key: str, others: Mapping[str, str], name: str | None = None
) -> Reading[ToolCall | None]:
    """Read an object with its keys in any order. `others` has a pattern for each that it may add.

    Arguments that come before the name cannot stream, and then the whole call is returned. That is
    not so if `name` is given, as the only one that can come.
    """
    held_arguments = None
    unread = {"name", arguments_key, *others}
    yield from scanner.expect("{")
    while True:
        key = yield from _read_word(scanner)
        if key not in unread:
            raise MalformedError
        unread.remove(key)
        yield from scanner.expect(":")
        if key == "name":
            yield from scanner.expect('"')
            name = yield from read_name(scanner, tool_set)
            yield from _end_string(scanner)
        elif key != arguments_key:
            if not re.fullmatch(others[key], (yield from _read_word(scanner))):
                raise MalformedError
        elif name is None:
            held_arguments = yield from _hold_arguments(scanner)
        else:
            yield from read_json_call(scanner, name)

        if held_arguments is None and arguments_key not in unread:
            if (yield from scanner.close(",", "}")) == "}":
                return None
            continue
        yield from scanner.skip_space()
        if name and held_arguments and (yield from scanner.take("}")):
            return ToolCall(name, held_arguments)
        yield from scanner.expect(",")


class JsonBlocks(BlockSyntax):
    """A block holds {"name": ..., "arguments": ...}, or a list of such objects."""

    holds_list = True
    has_ids = False  # whether the model may write an "id", which is not used

    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        calls = [self._call_rule(name, rule) for name, rule in arguments.items()]
        content = "call"
        if self.holds_list:
            more = "(COMMA call)*" if parallel_calls else ""
            content = f"(call | OPEN_ARRAY call {more} CLOSE_ARRAY)"
        return f"""{self.around(content)}
            call: OPEN_OBJECT ({" | ".join(calls)}) CLOSE_OBJECT
            CALL_ID: "\\"" {CALL_ID} "\\""
        """

    def around(self, content: str = EMPTY_ARRAY) -> str:
        """The rule for a block with this content."""
        closing = f"MARGIN? {literal(self.closing)}" if self.closing else ""
        return f"MARGIN? {content} {closing}"

    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.skip_space()
        if self.holds_list and (yield from scanner.take("[")):
            yield from self._read_list(scanner, tool_set)
        else:
            yield from self._read_call(scanner, tool_set)
        if self.closing:
            yield from scanner.close(self.closing)

    def write_calls(self, functions: list[Function]) -> str:
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        opening = self.openings[0]
        if self.holds_list:
            return opening + json.dumps(calls, ensure_ascii=False) + self.closing
        return "\n".join(f"{opening}\n{json.dumps(call, ensure_ascii=False)}\n{self.closing}" for call in calls)

    def _call_rule(self, name: str, rule: str) -> str:
        members = [f"{quoted('name')} COLON {quoted(name)}", f"{quoted('arguments')} COLON {rule}"]
        orders = list(permutations(members))
        if self.has_ids:
            orders += permutations([*members, f"{quoted('id')} COLON CALL_ID"])
        return " | ".join(" COMMA ".join(order) for order in orders)

    def _read_list(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.skip_space()
        if self.empty_block and (yield from scanner.take("]")):
            return
        yield from self._read_call(scanner, tool_set)
        while (yield from scanner.close(",", "]")) == ",":
            yield from self._read_call(scanner, tool_set)

    def _read_call(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        others = {"id": ".+"} if self.has_ids else {}
        only_name = tool_set.names[0] if len(tool_set.tools) == 1 else None
        if call := (yield from read_call_object(scanner, tool_set, "arguments", others, only_name)):
            scanner.give(call)


def _find_arguments(scanner: Scanner) -> Reading[None]:
    yield from scanner.skip_space()
    if (yield from scanner.peek()) != "{":
        raise MalformedError


def _hold_arguments(scanner: Scanner) -> Reading[str]:
    yield from _find_arguments(scanner)
    start = scanner.mark()
    yield from JsonReader(scanner, lambda _: None).value()
    return scanner.held(start)


def _read_word(scanner: Scanner) -> Reading[str]:
    yield from scanner.expect('"')
    word = yield from scanner.run(_WORD)
    yield from _end_string(scanner)
    return word


def _end_string(scanner: Scanner) -> Reading[None]:
    if not (yield from scanner.take('"')):
        raise MalformedError
