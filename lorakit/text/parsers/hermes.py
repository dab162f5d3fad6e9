"""<tool_call>{"name": "f", "arguments": {}}</tool_call>, as Hermes, Qwen 2.5 and Qwen 3 write it."""

import re
from collections.abc import Mapping

from lorakit.text.grammars.lark import ANY_TEXT, any_token_but, literal, quoted
from lorakit.text.parsers.json_call import read_call_object
from lorakit.text.parsers.protocol import CallRules, OutputParser, Part
from lorakit.text.tools import ToolSet

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"
_CLOSING_AFTER_SPACE = re.compile(rf"\s*{_CLOSING}")


class Hermes:
    signature = re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"')
    markup_tokens: tuple[str, ...] = (_OPENING, _CLOSING)
    is_bare_json = False

    def call_rules(
        self, tool_set: ToolSet, arguments: Mapping[str, str], control_tokens: Mapping[str, int]
    ) -> CallRules:
        bodies = []
        for name, rule in arguments.items():
            name_member = f"{quoted('name')} COLON {quoted(name)}"
            arguments_member = f"{quoted('arguments')} COLON {rule}"
            bodies.append(f"{name_member} COMMA {arguments_member}")
            bodies.append(f"{arguments_member} COMMA {name_member}")

        text_then_opening = "text_then_spelt_opening"
        if _OPENING in control_tokens:
            text_then_opening += f" | TEXT <[{control_tokens[_OPENING]}]>"
        definitions = f"""
            opening: {_tag(_OPENING, control_tokens)}
            after_opening: MARGIN? OPEN_OBJECT ({" | ".join(bodies)}) CLOSE_OBJECT MARGIN? closing
            closing: {_tag(_CLOSING, control_tokens)}
            text_then_call: {_runs_of_text(control_tokens)} ({text_then_opening}) after_opening
            text_then_spelt_opening[lazy]: TEXT {literal(_OPENING)}
            text: {_runs_of_text(control_tokens)} TEXT
            TEXT: {ANY_TEXT}
        """
        if tool_set.parallel_calls:
            # Text may follow a call. If it could not, a model that goes on would be pushed into another call.
            return CallRules("MARGIN? (opening after_opening MARGIN?)+", "text_then_call* text", definitions)
        return CallRules("MARGIN? opening after_opening MARGIN?", "text | text_then_call MARGIN?", definitions)

    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        return f"""
            start: {_runs_of_text(control_tokens)} TEXT
            TEXT: {ANY_TEXT} & ~({ANY_TEXT} {literal(_OPENING)} {ANY_TEXT})
        """

    def new_parser(self, tool_set: ToolSet, text_is_json: bool) -> OutputParser:
        return HermesParser(calls_follow_text=tool_set.choice == "auto" and not text_is_json)


def _tag(tag: str, control_tokens: Mapping[str, int]) -> str:
    """A model that has a token for the tag may still spell it out of ordinary tokens."""
    if tag in control_tokens:
        return f"<[{control_tokens[tag]}]> | {literal(tag)}"
    return literal(tag)


def _runs_of_text(control_tokens: Mapping[str, int]) -> str:
    """Text may hold control tokens, such as <think>."""
    control = any_token_but(_OPENING, control_tokens)
    return f"(TEXT {control})*" if control else ""


class HermesParser:
    """White space that only surrounds calls is markup, and is left out of the text."""

    def __init__(self, calls_follow_text: bool) -> None:
        self._calls_follow_text = calls_follow_text
        self._held = ""
        self._in_call = False
        self._in_text = False  # whether anything but white space has come since the start or the last call
        self._has_called = False

    def push(self, text: str) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            read = self._read_call if self._in_call else self._read_text
            if not read(parts):
                return parts
            self._in_call = not self._in_call

    def flush(self) -> list[Part]:
        if self._in_call:
            call = read_call_object(self._held).call("arguments")
            return [call] if call else []
        if self._has_called and self._held.isspace():
            return []
        if not self._calls_follow_text:  # so what is held can only be the start of a call
            return []
        return [self._held]

    def _read_text(self, parts: list[Part]) -> bool:
        """Move held text into `parts`, and say whether a call has opened."""
        text, opening, rest = self._held.partition(_OPENING)
        if not opening:
            text = _without_partial_opening(text)
            rest = self._held[len(text) :]
        self._in_text = self._in_text or bool(text.strip())

        if self._in_text and not self._calls_follow_text:
            parts.append(self._held)
            self._held = ""
            return False
        if self._in_text:
            parts.append(text)
        if self._in_text or opening:
            self._held = rest
        return bool(opening)

    def _read_call(self, parts: list[Part]) -> bool:
        """Move the held call into `parts` if it has closed, and say whether it has."""
        if _CLOSING not in self._held:
            return False
        found = read_call_object(self._held)
        call = found.call("arguments")
        if call is None or found.end is None:  # the tag was inside a string
            return False
        closing = _CLOSING_AFTER_SPACE.match(self._held, found.end)
        if closing is None:
            return False
        parts.append(call)
        self._held = self._held[closing.end() :]
        self._in_text = False
        self._has_called = True
        return True


def _without_partial_opening(text: str) -> str:
    start = text.rfind("<")
    if start >= 0 and _OPENING.startswith(text[start:]):
        return text[:start]
    return text
