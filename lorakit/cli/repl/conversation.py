"""Everything that decides the next answer. It is immutable, so a command that fails changes nothing."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from lorakit.cli.flags import DEFAULT_MAX_TOKENS

Messages: TypeAlias = list[dict[str, str]]
Settings: TypeAlias = dict[str, Any]

BASE = "base"


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    adapter: str | None


@dataclass(frozen=True)
class Conversation:
    adapter: str | None = None
    system: str | None = None
    settings: Settings = field(default_factory=dict)  # only those that the user chose
    turns: tuple[Turn, ...] = ()
    dropped: int = 0  # how many of the first turns no longer fit the context. They are still saved

    @property
    def max_tokens(self) -> int:
        return int(self.settings.get("max_tokens", DEFAULT_MAX_TOKENS))

    def messages(self, question: str) -> Messages:
        """What the model is sent."""
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for turn in self.turns[self.dropped :]:
            messages += [{"role": "user", "content": turn.question}, {"role": "assistant", "content": turn.answer}]
        return [*messages, {"role": "user", "content": question}]

    def with_turn(self, question: str, answer: str) -> Self:
        return replace(self, turns=(*self.turns, Turn(question, answer, self.adapter)))

    def without_last_turn(self) -> Self:
        turns = self.turns[:-1]
        # With no turn left to send, there is room for the dropped ones again.
        return replace(self, turns=turns, dropped=self.dropped if self.dropped < len(turns) else 0)
