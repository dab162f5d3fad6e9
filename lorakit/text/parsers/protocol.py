"""What each model's syntax provides. To add one, write a `CallSyntax` and list it in `detection.py`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lorakit.text.tools import ToolSet


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON text, as the model wrote it


# What an answer is made of, in the order in which it was written. A string is text for the reader.
Part = str | ToolCall


class OutputParser(Protocol):
    """Splits one answer into parts as its text arrives."""

    def push(self, text: str) -> list[Part]:
        """The parts that are now certain. What may yet become markup is held back."""

    def flush(self) -> list[Part]:
        """The rest, when the answer has ended. A call whose arguments were cut off is left out."""


@dataclass(frozen=True)
class CallRules:
    """A grammar in llguidance's Lark syntax: an expression for each kind of answer, and the rules that they use."""

    calls: str  # one or more calls, and nothing else
    text_or_calls: str
    definitions: str


class CallSyntax(Protocol):
    """How one family of models writes calls. `control_tokens` gives the id of each token that no text matches."""

    signature: re.Pattern[str]  # found in the prompt of a conversation that holds a call
    markup_tokens: tuple[str, ...]  # which decoding must keep, even if they are special
    is_bare_json: bool  # whether nothing marks a call off from an answer in JSON

    def call_rules(
        self, tool_set: ToolSet, arguments: Mapping[str, str], control_tokens: Mapping[str, int]
    ) -> CallRules:
        """`arguments` names the rule for the arguments of each tool that may be called."""

    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        """The whole grammar of an answer that holds no call."""

    def new_parser(self, tool_set: ToolSet, text_is_json: bool) -> OutputParser:
        """With `text_is_json`, an answer that does not start with a call is JSON, whatever its strings hold."""
