"""{"name": "f", "parameters": {}} as the whole answer, perhaps after <|python_tag|>, as Llama 3.1 and 3.2 write it.

No tag need mark the call, so it is known by its head: its JSON up to and with the key "parameters".
Other JSON is an ordinary answer. Llama's templates take one call to a message.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

from lorakit.text.grammars.lark import ANY_TEXT, any_token_but, literal
from lorakit.text.parsers.json_call import read_call_object
from lorakit.text.parsers.protocol import CallRules, OutputParser, Part
from lorakit.text.tools import ToolSet

_TAG = "<|python_tag|>"
_TYPE = ('"type"', ":", '"function"')
_STRING_OR_SPACE = re.compile(r'("[^"]*"?)|[ \t\r\n]+')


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


class Llama3:
    signature = re.compile(r'\{"name": "f", "parameters": \{\s*"probe"')
    markup_tokens: tuple[str, ...] = (_TAG,)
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

        tag = "SPELT_TAG"
        if _TAG in control_tokens:
            tag += f" | MARGIN? <[{control_tokens[_TAG]}]>"
        definitions = f"""
            call: ({tag})? ({" | ".join(calls)}) MARGIN?
            SPELT_TAG: MARGIN? {literal(_TAG)}
            {heads}
            {_text_rules(tool_set, control_tokens)}
        """
        return CallRules("call", "text | call", definitions)

    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        return "start: text" + _text_rules(tool_set, control_tokens)

    def new_parser(self, tool_set: ToolSet, text_is_json: bool) -> OutputParser:
        return Llama3Parser(tool_set)


def _spaced(pieces: tuple[str, ...], space: str) -> str:
    return f" {space} ".join(map(literal, pieces))


def _text_rules(tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
    starts = [(_TAG,), *sorted(_binding_heads(tool_set))]
    any_start = " | ".join(_spaced(start, "ANY_SPACE") for start in starts)
    control = any_token_but(_TAG, control_tokens)
    more_text = f"({control} TEXT)*" if control else ""
    return rf"""
        text: TEXT {more_text}
        TEXT: {ANY_TEXT} & ~(ANY_SPACE ({any_start}) {ANY_TEXT})
        ANY_SPACE: /[ \t\r\n]*/
    """


class Llama3Parser:
    """Holds an answer back for as long as it may be a call."""

    def __init__(self, tool_set: ToolSet) -> None:
        self._names = tool_set.names
        self._is_required = tool_set.choice == "required"
        self._binding_starts = (_TAG, *map("".join, _binding_heads(tool_set)))
        heads = {layout.head for name in self._names for layout in _layouts(name)}
        self._starts = (_TAG, *map("".join, heads))
        self._held = ""
        self._has_head = False
        self._is_text = False

    def push(self, text: str) -> list[Part]:
        if self._is_text:
            return [text]
        self._held += text
        if self._has_head:
            return []
        compact = self._held_without_space()
        self._has_head = compact.startswith(self._starts)
        if self._has_head or any(start.startswith(compact) for start in self._starts):
            return []
        self._is_text = True
        return [self._held]

    def flush(self) -> list[Part]:
        if self._is_text:
            return []
        markup = self._held.strip().removeprefix(_TAG)
        found = read_call_object(markup)
        call = found.call("parameters")
        if self._is_required or self._held_without_space().startswith(self._binding_starts):
            return [call] if call else []

        # The grammar left this answer free, so it is a call only if all of it is one.
        has_other_keys = found.members.keys() - {"name", "parameters", "type"}
        is_whole = found.end == len(markup) and not has_other_keys
        if call and is_whole and call.name in self._names:
            return [call]
        return [self._held]

    def _held_without_space(self) -> str:
        return _STRING_OR_SPACE.sub(r"\1", self._held)
