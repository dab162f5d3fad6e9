"""Messages on channels, as gpt-oss writes them. A call is a message to a function:

    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

The recipient may come before the channel. A message to nobody is text. The thought, and the header
of a final message that follows it, have been read before this parser starts.
"""

from collections.abc import Mapping

from lorakit.text.grammars.lark import ANY_TEXT, any_of, any_token, literal
from lorakit.text.parsers.json_call import read_json_call
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.parsers.syntax import CallRules, CallSyntax, read_name
from lorakit.text.tools import ToolSet

_CHANNEL = "<|channel|>"
_CHANNELS = ("commentary", "analysis", "final")
_RECIPIENT = "to=functions."
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_NEXT = "<|start|>assistant"


class GptOss(CallSyntax):
    name = "gpt-oss"
    markup_tokens = (_CHANNEL, _MESSAGE, "<|constrain|>", "<|start|>", *_ENDS)
    openings = (_RECIPIENT, _CHANNEL)
    has_one_call_per_message = True

    def call_rules(
        self, tool_set: ToolSet, arguments: Mapping[str, str], control_tokens: Mapping[str, int]
    ) -> CallRules:
        calls = []
        for name, rule in arguments.items():
            recipient = f"RECIPIENT {literal(name)}"
            calls.append(f"({recipient} CHANNEL | CHANNEL {recipient}) BODY MARGIN? {rule}")
        more = f'("<|end|>" {literal(_NEXT)} call)*' if tool_set.parallel_calls else ""
        # Some checkpoints do not list <|call|> as an end token. The answer must end after it all the same.
        definitions = f"""
            calls: call {more} ("<|end|>" | "<|call|>")?
            call: {" | ".join(calls)}
            RECIPIENT: " "? {literal(_RECIPIENT)}
            CHANNEL: {literal(_CHANNEL)} {any_of(_CHANNELS[:2])}
            BODY: (" "? ("<|constrain|>" " "?)? ("json" | "code"))? {literal(_MESSAGE)}
            preamble: CHANNEL BODY words_then_end {literal(_NEXT)}
            words_then_end[lazy]: {ANY_TEXT} "<|end|>"
            last_words: CHANNEL BODY TEXT
            {_text_rules(control_tokens)}
        """
        return CallRules("calls", "preamble* (text | last_words | calls)", definitions)

    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        return "start: text" + _text_rules(control_tokens)

    def read_answer(self, scanner: Scanner, tool_set: ToolSet, text_is_json: bool) -> Reading[None]:
        try:
            while True:
                yield from _read_message(scanner, tool_set)
                yield from scanner.close(_NEXT)
        except MalformedError:  # as is an answer that has no header, or that has ended
            yield from scanner.rest_as_text()


def _text_rules(control_tokens: Mapping[str, int]) -> str:
    control = any_token(control_tokens)
    more_text = f"({control} WORDS)*" if control else ""
    return rf"""
        text: (TEXT | {literal(f"{_CHANNEL}final{_MESSAGE}")} WORDS) {more_text}
        TEXT: WORDS & ~(/[ \t\r\n]*/ {literal(_RECIPIENT)} {ANY_TEXT})
        WORDS: {ANY_TEXT} & ~({ANY_TEXT} {any_of((_CHANNEL, *_ENDS))} {ANY_TEXT})
    """


def _read_message(scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
    name = yield from _read_recipient(scanner, tool_set)
    yield from scanner.expect(_CHANNEL)
    if not (yield from scanner.take(*_CHANNELS)):
        raise MalformedError
    name = name or (yield from _read_recipient(scanner, tool_set))
    for optional in (("<|constrain|>",), ("json", "code")):
        yield from scanner.skip_space()
        yield from scanner.take(*optional)
    yield from scanner.expect(_MESSAGE)
    if name:
        yield from read_json_call(scanner, name)
        yield from scanner.close(*_ENDS)
    else:
        scanner.drop_held()
        yield from scanner.text_until(*_ENDS)
        scanner.drop_held()


def _read_recipient(scanner: Scanner, tool_set: ToolSet) -> Reading[str | None]:
    yield from scanner.skip_space()
    if (yield from scanner.take(_RECIPIENT)):
        return (yield from read_name(scanner, tool_set))
    return None
