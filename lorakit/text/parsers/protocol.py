"""What each model's syntax provides. To add one, write a `CallSyntax` and list it in `detection.py`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lorakit.text.tools import ToolSet


class ToolCall(NamedTuple):
    """A new call, with as much of its arguments as is certain. That may be none of them."""

    name: str
    arguments: str = ""  # JSON text


class MoreArguments(NamedTuple):
    """The next piece of the JSON text of the latest call's arguments."""

    text: str


# What an answer is made of, in the order in which it was written. A string is text for the reader.
Part = str | ToolCall | MoreArguments


class OutputParser(Protocol):
    """Splits one answer into parts as its text arrives. It sees only what follows the thought.

    A part cannot be taken back, since it may have been sent. So a `ToolCall` is given only once the
    name is whole and the arguments have begun. Markup that fails or ends before that is text. After
    it, the call stays with the arguments that it has, and whatever does not fit it is text.

    Joined up, the parts must not depend on where the text was cut. No text may be read again and
    again, since an answer arrives in as many pieces as it has tokens.
    """

    def push(self, text: str) -> list[Part]:
        """The parts that are now certain. What may yet become markup is held back."""

    def flush(self) -> list[Part]:
        """The rest, when the answer has ended.

        Arguments that were cut off are never closed, so that nobody can take them for whole ones.
        """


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
