"""{"name": "f", "parameters": {}} as the whole answer, perhaps after <|python_tag|>, as Llama 3.1 and 3.2 write it.

No tag need mark the call, so it is known by its head: its JSON up to and with the key "parameters".
Other JSON is an ordinary answer. Llama's templates take one call to a message.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

from lorakit.text.grammars.lark import ANY_TEXT, any_token, literal
from lorakit.text.parsers.json_call import read_call_object
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.parsers.syntax import CallRules, CallSyntax
from lorakit.text.tools import ToolSet

_TAG = "<|python_tag|>"
_TYPE = ('"type"', ":", '"function"')


@dataclass(frozen=True)
class _Layout:
    """One order of a call's keys, as the pieces of JSON before and after its arguments."""

    head: tuple[str, ...]
    tail: tuple[str, ...]
    names_tool_first: bool


def _layouts(name: str) -> Iterator[_Layout]:
    name_member = ('"name"', ":", f'"{name}"')
    for members in ([name_member], *permutations([name_member, _TYPE])):
        for count in range(len(members) + 1):
            before = [piece for member in members[:count] for piece in (*member, ",")]
            after = [piece for member in members[count:] for piece in (",", *member)]
            yield _Layout(
                head=("{", *before, '"parameters"'),
                tail=(*after, "}"),
                names_tool_first=name_member in members[:count],
            )


def _binding_heads(tool_set: ToolSet) -> set[tuple[str, ...]]:
    """The heads after which an answer must be a call.

    One that names no tool may as well start an ordinary answer, so it binds only if a call must be kept to a schema.
    """
    strict = any(tool.strict for tool in tool_set.tools)
    binds_all = tool_set.choice == "required" or (strict and tool_set.choice == "auto")
    layouts = [layout for name in tool_set.names for layout in _layouts(name)]
    return {layout.head for layout in layouts if binds_all or layout.names_tool_first}


class Llama3(CallSyntax):
    name = "Llama 3"
    markup_tokens = (_TAG,)
    has_one_call_per_message = True
    is_bare_json = True

    def call_rules(
        self, tool_set: ToolSet, arguments: Mapping[str, str], control_tokens: Mapping[str, int]
    ) -> CallRules:
        # A head is one terminal, since the lexer cannot go back to where text and a call parted ways.
        terminals: dict[tuple[str, ...], str] = {}
        calls = []
        for name, rule in arguments.items():
            for layout in _layouts(name):
                head = terminals.setdefault(layout.head, f"HEAD_{len(terminals)}")
                calls.append(f"{head} COLON {rule} SPACE? {_spaced(layout.tail, 'SPACE?')}")
        heads = "\n".join(f"{terminal}: MARGIN? {_spaced(head, 'SPACE?')}" for head, terminal in terminals.items())

        definitions = f"""
            call: TAG? ({" | ".join(calls)}) MARGIN?
            TAG: MARGIN? {literal(_TAG)}
            {heads}
            {_text_rules(tool_set, control_tokens)}
        """
        return CallRules("call", "text | call", definitions)

    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        return "start: text" + _text_rules(tool_set, control_tokens)

    def read_answer(self, scanner: Scanner, tool_set: ToolSet, text_is_json: bool) -> Reading[None]:
        with suppress(MalformedError):
            yield from scanner.skip_space()
            yield from scanner.take(_TAG)
            call = yield from read_call_object(scanner, tool_set, "parameters", {"type": "function"})
            yield from scanner.skip_space()
            if not (yield from scanner.peek()):
                scanner.drop_held()
                if call:  # the grammar may have left it free, so it is a call only if nothing follows
                    scanner.give(call)
        yield from scanner.rest_as_text()


def _spaced(pieces: tuple[str, ...], space: str) -> str:
    return f" {space} ".join(map(literal, pieces))


def _text_rules(tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
    starts = [(_TAG,), *sorted(_binding_heads(tool_set))]
    any_start = " | ".join(_spaced(start, "ANY_SPACE") for start in starts)
    control = any_token(control_tokens)
    more_text = f"({control} TEXT)*" if control else ""
    return rf"""
        text: TEXT {more_text}
        TEXT: {ANY_TEXT} & ~(ANY_SPACE ({any_start}) {ANY_TEXT})
        ANY_SPACE: /[ \t\r\n]*/
    """
