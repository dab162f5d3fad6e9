"""Everything that decides the next answer. It is immutable, so a command that fails changes nothing."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from lorakit.base.settings import DEFAULT_MAX_TOKENS
from lorakit.cli.repl.attachments import content_of

Messages: TypeAlias = list[dict[str, Any]]
Settings: TypeAlias = dict[str, Any]


def user_message(text: str, images: tuple[str, ...]) -> dict[str, Any]:
    return {"role": "user", "content": content_of(text, images)}


def assistant_message(text: str, reasoning: str | None) -> dict[str, Any]:
    message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning"] = reasoning
    return message


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    adapter: str | None
    images: tuple[str, ...] = ()  # of the question, as data URLs
    reasoning: str | None = None

    def question_message(self) -> dict[str, Any]:
        return user_message(self.question, self.images)

    def answer_message(self) -> dict[str, Any]:
        return assistant_message(self.answer, self.reasoning)


@dataclass(frozen=True)
class Conversation:
    adapter: str | None = None
    system: str | None = None
    settings: Settings = field(default_factory=dict)  # only those that the user chose
    turns: tuple[Turn, ...] = ()
    dropped: int = 0  # how many of the first turns no longer fit the context. They are still saved
    images: tuple[str, ...] = ()  # of the question that is being asked

    @property
    def max_tokens(self) -> int:
        return int(self.settings.get("max_tokens", DEFAULT_MAX_TOKENS))

    def messages(self, question: str) -> Messages:
        """What the model is sent."""
        messages: Messages = []
        if self.system is not None:
            messages.append({"role": "system", "content": self.system})
        for turn in self.turns[self.dropped :]:
            messages.append(turn.question_message())
            messages.append(turn.answer_message())
        return [*messages, user_message(question, self.images)]

    def with_turn(self, question: str, answer: str, reasoning: str | None = None) -> Self:
        turn = Turn(question, answer, self.adapter, self.images, reasoning)
        return replace(self, turns=(*self.turns, turn), images=())

    def before_last_answer(self) -> Self:
        """To ask the last question again."""
        return replace(self.without_last_turn(), images=self.turns[-1].images)

    def without_last_turn(self) -> Self:
        turns = self.turns[:-1]
        # With no turn left to send, there is room for the dropped ones again.
        dropped = self.dropped if self.dropped < len(turns) else 0
        return replace(self, turns=turns, dropped=dropped)
