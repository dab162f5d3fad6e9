"""Puts a thought in front of the text and the grammar of a chat's answer."""

from dataclasses import dataclass, replace

from lorakit.base.settings import Sampling
from lorakit.text.grammars.shaping import AnswerShape
from lorakit.text.stream import TextStream
from lorakit.text.thoughts.gate import ThoughtGate
from lorakit.text.thoughts.syntax import Phase, ThoughtStart
from lorakit.text.tools import ToolSet


@dataclass(frozen=True)
class ShapeWithThought:
    answer: AnswerShape
    start: ThoughtStart

    def new_text(self) -> TextStream:
        text = self.answer.new_text()
        text.expect_thought(self.start)
        return text

    def new_grammar(self) -> ThoughtGate | None:
        grammar = self.answer.new_grammar()
        if grammar is None:
            return None
        return ThoughtGate(grammar, self.start, self.new_text().spell_special, self.answer.lead)


def with_thought(
    answer: AnswerShape, start: ThoughtStart | None, sampling: Sampling, tool_set: ToolSet | None
) -> AnswerShape | ShapeWithThought:
    """`start` is None for a prompt that no template made. Its answer is raw text."""
    if start is None or start.phase is Phase.ANSWER:
        return answer
    if start.phase is Phase.BEFORE and _describes_thought(sampling, start.syntax.opening):
        return answer
    if tool_set and tool_set.choice == "required":
        # No call can follow the header of the final answer, so the grammar gets to refuse that.
        start = replace(start, syntax=replace(start.syntax, answer_opening=""))
    return ShapeWithThought(answer, start)


def _describes_thought(sampling: Sampling, opening: str) -> bool:
    """A pattern such as "<think>.*</think>[0-9]+" is meant for all that the model writes."""
    pattern = (sampling.regex or "").replace("\\", "")
    return any(text.lstrip("^").startswith(opening) for text in (pattern, *(sampling.choice or ())))
