"""The ways in which models write calls of tools: for each, how to know it, its grammar, and how to read it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

from lorakit.base.errors import RequestError
from lorakit.text.templates import apply_template
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import ToolSet

_ANY_TEXT = "/(?s:.*)/"
_PROBE_CALL = {"id": "probe0001", "type": "function", "function": {"name": "f", "arguments": {"probe": 1}}}
_PROBE: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "tool_call_id": "probe0001", "name": "f", "content": "Done"},
]


class CallFormat(Protocol):
    """`arguments` has a grammar expression for each tool that may be called. `controls` are token ids by their text."""

    sign: re.Pattern[str]  # in the prompt of a conversation that holds a call
    markup_tokens: tuple[str, ...]  # which decoding must keep, even if they are special
    follows_text: bool  # whether a call may come after some text, or must be the whole answer

    def openings(self, names: list[str]) -> tuple[str, ...]:
        """The texts with which a call begins."""

    def calls_rules(self, arguments: Mapping[str, str], controls: Mapping[str, int], several: bool) -> str:
        """Defines `calls`, which are the whole answer, and `text_or_calls`."""

    def text_rules(self, names: list[str], controls: Mapping[str, int]) -> str:
        """Defines `text`, which holds no call."""

    def read(self, markup: str) -> Iterator[tuple[str, str]]:
        """The name and the arguments' JSON of each call, short of one that was cut off."""


class Hermes:
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>, as Qwen 2.5 and 3 write it too."""

    sign = re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"')
    markup_tokens: tuple[str, ...] = ("<tool_call>", "</tool_call>")
    follows_text = True
    _head = re.compile(r'(?:\s*\}\s*</tool_call>)?\s*<tool_call>\s*\{"name": "([^"]*)", "arguments":\s*')

    def openings(self, names: list[str]) -> tuple[str, ...]:
        return ("<tool_call>",)

    def calls_rules(self, arguments: Mapping[str, str], controls: Mapping[str, int], several: bool) -> str:
        opening, closing = (_spelling(markup, controls) for markup in self.markup_tokens)
        heads = (json.dumps(f'{{"name": "{name}", "arguments": ') + rule for name, rule in arguments.items())
        more = f'("\\n"? {opening} call)*' if several else ""
        # The model may also spell the opening out of ordinary tokens, where it has a token for it.
        return f"""
            calls: {opening} rest
            text_or_calls: (TEXT {_any_control(controls, "<tool_call>")})* (TEXT | spelt rest | TEXT {opening} rest)
            spelt[lazy]: TEXT "<tool_call>"
            rest: call {more}
            call: "\\n"? ({" | ".join(heads)}) "}}" "\\n"? {closing}
            TEXT: {_ANY_TEXT}
        """

    def text_rules(self, names: list[str], controls: Mapping[str, int]) -> str:
        return f"""
            text: (TEXT {_any_control(controls, "<tool_call>")})* TEXT
            TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} "<tool_call>" {_ANY_TEXT})
        """

    def read(self, markup: str) -> Iterator[tuple[str, str]]:
        return _read_calls(self._head, markup)


class Llama3:
    """{"name": "f", "parameters": {}} as the whole answer, perhaps after <|python_tag|>. Its templates take one."""

    sign = re.compile(r'\{"name": "f", "parameters": \{\s*"probe"')
    markup_tokens: tuple[str, ...] = ("<|python_tag|>",)
    follows_text = False
    _head = re.compile(r'(?:<\|python_tag\|>)?\{(?:"type": "function", )?"name": "([^"]*)", "parameters":\s*')

    def openings(self, names: list[str]) -> tuple[str, ...]:
        # With the name, so that other JSON is still an answer.
        return ("<|python_tag|>", *(head for name in names for head in self._heads(name)))

    def calls_rules(self, arguments: Mapping[str, str], controls: Mapping[str, int], several: bool) -> str:
        calls = (f'({_any_of(self._heads(name))}) " " {rule}' for name, rule in arguments.items())
        return f"""
            calls: {_spelling("<|python_tag|>", controls)}? ({" | ".join(calls)}) "}}"
            text_or_calls: text | calls
            {self.text_rules(list(arguments), controls)}
        """

    def text_rules(self, names: list[str], controls: Mapping[str, int]) -> str:
        return f"""
            text: TEXT ({_any_control(controls, "<|python_tag|>")} TEXT)*
            TEXT: {_ANY_TEXT} & ~(({_any_of(self.openings(names))}) {_ANY_TEXT})
        """

    def read(self, markup: str) -> Iterator[tuple[str, str]]:
        return _read_calls(self._head, markup)

    def _heads(self, name: str) -> tuple[str, ...]:
        return tuple(f'{{{kind}"name": "{name}", "parameters":' for kind in ("", '"type": "function", '))


def find_format(chat_tokenizer: ChatTokenizer, tool_set: ToolSet) -> CallFormat:
    """By what the template makes of a call, since its source and the model's name can mislead."""
    prompt = ""
    with suppress(RequestError):  # its complaint would be about messages that the user never sent
        prompt = apply_template(chat_tokenizer, _PROBE, tool_set.definitions[:1])
    formats: tuple[CallFormat, ...] = (Hermes(), Llama3())
    for each in formats:
        if each.sign.search(prompt):
            return each
    raise RequestError(
        "This chat template writes calls of tools in neither the Hermes format nor Llama 3's, so they cannot be read. "
        "Leave out tools, or ask for the arguments with json_schema."
    )


def _spelling(markup: str, controls: Mapping[str, int]) -> str:
    return f"<[{controls[markup]}]>" if markup in controls else json.dumps(markup)


def _any_of(texts: tuple[str, ...]) -> str:
    return " | ".join(map(json.dumps, texts))


def _any_control(controls: Mapping[str, int], but: str) -> str:
    """Text may hold tokens such as <think>."""
    return f"<[{','.join(str(token) for text, token in controls.items() if text != but)}]>"


def _read_calls(head: re.Pattern[str], markup: str) -> Iterator[tuple[str, str]]:
    position = 0
    with suppress(ValueError, RecursionError):
        while match := head.match(markup, position):
            _, position = json.JSONDecoder(parse_int=str).raw_decode(markup, match.end())
            yield match[1], markup[match.end() : position]
