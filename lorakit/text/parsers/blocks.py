"""What most syntaxes share: an answer is text with blocks in it, and a marker opens each block."""

from abc import abstractmethod
from collections.abc import Mapping

from lorakit.text.grammars.lark import ANY_TEXT, any_of, any_token
from lorakit.text.parsers.scanner import MalformedError, Reading, Scanner
from lorakit.text.parsers.syntax import CallRules, CallSyntax
from lorakit.text.tools import ToolSet


class BlockSyntax(CallSyntax):
    """White space that only surrounds blocks is markup, and is left out of the text."""

    empty_block: str | None = None  # the rule for one that holds no call, if the model writes such

    @abstractmethod
    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        """An expression for what follows the opening. Definitions may come after it."""

    @abstractmethod
    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        """Read what follows the opening."""

    def call_rules(
        self, tool_set: ToolSet, arguments: Mapping[str, str], control_tokens: Mapping[str, int]
    ) -> CallRules:
        or_empty = f" | {self.empty_block}" if self.empty_block else ""
        definitions = f"""
            OPENING: {any_of(self.openings)}
            block: {self.block_rule(arguments, tool_set.parallel_calls)}
            text_then_block: {_runs_of_text(control_tokens)} text_then_opening (block{or_empty})
            text_then_opening[lazy]: TEXT OPENING
            text: {_runs_of_text(control_tokens)} TEXT
            TEXT: {ANY_TEXT}
        """
        if tool_set.parallel_calls:
            # Text may follow a call. If it could not, a model that goes on would be pushed into another call.
            return CallRules("MARGIN? (OPENING block MARGIN?)+", "text_then_block* text", definitions)
        return CallRules("MARGIN? OPENING block MARGIN?", "text | text_then_block MARGIN?", definitions)

    def text_grammar(self, tool_set: ToolSet, control_tokens: Mapping[str, int]) -> str:
        return f"""
            start: {_runs_of_text(control_tokens)} TEXT
            TEXT: {ANY_TEXT} & ~({ANY_TEXT} {any_of(self.openings)} {ANY_TEXT})
        """

    def read_answer(self, scanner: Scanner, tool_set: ToolSet, text_is_json: bool) -> Reading[None]:
        calls_follow_text = tool_set.choice == "auto" and not text_is_json
        follows_block = False
        while True:
            yield from scanner.skip_space()
            if follows_block and not (yield from scanner.peek()):
                return
            opening = yield from scanner.take(*self.openings)
            if not opening and calls_follow_text:
                opening = yield from scanner.text_until(*self.openings)
            if not opening:
                yield from scanner.rest_as_text()
                return
            try:
                yield from self.read_block(scanner, tool_set)
                follows_block = True
            except MalformedError:
                scanner.give_held_as_text()
                follows_block = False


def _runs_of_text(control_tokens: Mapping[str, int]) -> str:
    """Text may hold control tokens."""
    control = any_token(control_tokens)
    return f"(TEXT {control})*" if control else ""
