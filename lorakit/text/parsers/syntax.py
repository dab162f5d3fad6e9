"""What a syntax of calls provides. To add one, write a `CallSyntax` and list it in `detection.py`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lorakit.text.grammars.notation import JSON, Notation
from lorakit.text.messages import Message
from lorakit.text.parsers.protocol import OutputParser
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.tools import NAME_CHARACTERS, ToolSet

_NAME = re.compile(f"{NAME_CHARACTERS}*")

# The "function" of a call in a message: its name, and its arguments as a dict.
Function = Mapping[str, Any]


@dataclass(frozen=True)
class CallRules:
    """A grammar in llguidance's Lark syntax: an expression for each kind of answer, and their rules."""

    calls: str  # one or more calls, and nothing else
    text_or_calls: str
    definitions: str


class CallSyntax(ABC):
    """How one family of models writes calls.

    Its rules and its parser both see plain text: the `markup_tokens` count as their spelling, even
    if they are special. `control_tokens` gives the ids of the other tokens that no text matches.
    """

    name: str
    markup_tokens: tuple[str, ...]
    openings: tuple[str, ...] = ()  # any one of these starts a call, wherever it stands
    closing = ""  # which must follow, if another syntax differs only by having none
    notation: Notation = JSON  # of the arguments
    is_bare_json = False  # whether nothing marks a call off from an answer in JSON
    has_short_ids = False  # whether a call's id must be nine letters or digits
    has_one_call_per_message = False  # in what its templates can show of a conversation

    @abstractmethod
    def call_rules(
        self, tool_set: ToolSet, arguments: Mapping[str, str], control_tokens: Mapping[str, int]
    ) -> CallRules:
        """`arguments` names the rule for the arguments of each tool that may be called."""

    @abstractmethod
    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        """The whole grammar of an answer that holds no call."""

    @abstractmethod
    def read_answer(self, scanner: Scanner, tool_set: ToolSet, text_is_json: bool) -> Reading[None]:
        """Read to the end of the answer, and raise nothing."""

    def new_parser(self, tool_set: ToolSet, text_is_json: bool) -> OutputParser:
        """With `text_is_json`, an answer that does not start with a call is JSON, whatever it holds."""
        return Scanner(partial(self.read_answer, tool_set=tool_set, text_is_json=text_is_json))

    # The rest is for families whose templates write no calls.

    def is_meant_by(self, prompts: str, model_width: int) -> bool:
        """`prompts` is what the template writes when it is given tools in every known way."""
        return False

    def write_calls(self, functions: list[Function]) -> str:
        """As the model would have."""
        raise NotImplementedError

    def show_tools(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """The messages for a template that does not read `tools`."""
        return messages

    def tool_variables(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """The variables for such a template."""
        return {}


def read_name(scanner: Scanner, tool_set: ToolSet) -> Reading[str]:
    name = yield from scanner.run(_NAME)
    if name not in tool_set.names:
        raise MalformedError
    return name
