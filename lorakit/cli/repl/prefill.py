"""The start of an answer, from which /continue has the model go on."""

from dataclasses import dataclass

from lorakit.cli.repl.responder import Pieces, Thought
from lorakit.text.thoughts.reader import ThoughtReader
from lorakit.text.thoughts.syntax import SYNTAXES, Phase, ThoughtStart


@dataclass(frozen=True)
class Prefill:
    text: str
    reasoning: str | None = None

    @property
    def continued_field(self) -> str:
        """An answer that was cut off while it thought goes on thinking."""
        return "reasoning" if self.reasoning and not self.text else "content"

    def pieces(self) -> Pieces:
        """As if the model had written it. A text that the user typed may itself open a thought."""
        if self.reasoning:
            yield Thought(self.reasoning)
        text = self.text
        for syntax in SYNTAXES:
            if self.text.startswith(syntax.opening):
                reader = ThoughtReader(ThoughtStart(syntax, Phase.BEFORE))
                text = reader.push(self.text) + reader.flush()
                yield Thought(reader.whole())
        if text:
            yield text
