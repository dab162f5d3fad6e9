"""What a chat needs from whatever answers it: an engine of its own, or a server."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from rich.console import RenderableType

from lorakit.cli.repl.conversation import Messages, Settings
from lorakit.display.wording import counted


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How an answer ended."""

    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    first_token_seconds: float
    total_seconds: float
    request_id: str

    def __str__(self) -> str:
        parts = [counted(self.new_tokens, "token")]
        decode_seconds = self.total_seconds - self.first_token_seconds
        if self.new_tokens > 1 and decode_seconds > 0:
            parts.append(f"{(self.new_tokens - 1) / decode_seconds:.0f}/s")
        parts.append(f"first in {self.first_token_seconds:.2f} s")
        parts.append(f"{self.cached_tokens} of {self.prompt_tokens} prompt tokens cached")
        return ", ".join(parts)


@dataclass(frozen=True)
class Thought:
    """A piece of the reasoning."""

    text: str


Pieces: TypeAlias = Iterator[Thought | str | Outcome]  # in that order, as they come


class Responder(Protocol):
    model: str

    def adapters(self) -> list[str]: ...

    def generates(self, adapter: str) -> bool:
        """False for a classifier or an embedding adapter."""

    def check(self, adapter: str) -> None:
        """Raise now if a question to this adapter would fail."""

    def ask(self, messages: Messages, adapter: str | None, settings: Settings) -> AbstractContextManager[Pieces]:
        """A refusal is raised on entering. Leaving early cancels the answer."""

    def compare(self, messages: Messages, adapters: list[str | None], settings: Settings) -> RenderableType: ...

    def render(self, messages: Messages, adapter: str | None, settings: Settings) -> str: ...

    def explain(self, outcome: Outcome) -> str: ...

    def load(self, argument: str) -> str:
        """Load [NAME=]SOURCE, and give its name."""

    def reload(self, name: str) -> None: ...

    def unload(self, name: str) -> None: ...
