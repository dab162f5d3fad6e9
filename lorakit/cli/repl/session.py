"""One chat: its conversation, and the asking of questions."""

import textwrap
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain

from rich.console import RenderableType

from lorakit.cli.repl.chat_file import OwnFiles
from lorakit.cli.repl.conversation import Conversation, Messages, Settings, assistant_message
from lorakit.cli.repl.fitting import send_fitted
from lorakit.cli.repl.prefill import Prefill
from lorakit.cli.repl.responder import Outcome, Pieces, Responder, Thought
from lorakit.cli.repl.screen import answer_writer
from lorakit.cli.repl.settings import of_answer
from lorakit.cli.terminal import ThoughtPrinter, console, note, note_cut
from lorakit.display.wording import adapter_label

_MOST_DROPS_LISTED = 5


class Session:
    def __init__(self, responder: Responder, conversation: Conversation) -> None:
        self.responder = responder
        self.conversation = conversation
        self.outcome: Outcome | None = None  # of the last turn, if it ran to its end in this session
        self.files = OwnFiles()
        self.attached: tuple[str, ...] = ()  # images for the next question

    def take_attached(self) -> Conversation:
        """The conversation with those images, which go with one question whatever becomes of it."""
        conversation = replace(self.conversation, images=self.attached)
        self.attached = ()
        return conversation

    def ask(self, question: str, before: Conversation, start: Prefill | None = None) -> None:
        """Make the conversation `before` and one more turn. If no answer begins, it stays as it is.

        The answer goes on from `start`, if there is one. Of several answers, each takes the place of the one before.
        """
        count = int(before.settings.get("n", 1))
        for index in range(count):
            if count > 1:
                note(f"Answer {index + 1} of {count}:")
            self._ask_once(question, before, start, index)

    def _ask_once(self, question: str, before: Conversation, start: Prefill | None, index: int) -> None:
        with ExitStack() as stack:

            def send(messages: Messages, settings: Settings) -> Pieces:
                settings = of_answer(settings, index)
                if start is not None:
                    messages = [*messages, assistant_message(start.text, start.reasoning)]
                    settings |= {"continue_final_message": start.continued_field, "add_generation_prompt": False}
                pieces = stack.enter_context(self.responder.ask(messages, before.adapter, settings))
                return chain(start.pieces(), pieces) if start else pieces

            pieces, sent = send_fitted(before, question, send)
            _say_what_was_dropped(before, sent)
            outcome = self._receive(pieces, question, sent)
        if outcome:
            _say_how_it_ended(outcome, sent)

    def compare(self, question: str, before: Conversation, adapters: list[str | None]) -> None:
        def send(messages: Messages, settings: Settings) -> RenderableType:
            return self.responder.compare(messages, adapters, of_answer(settings, 0))

        comparison, sent = send_fitted(before, question, send)
        _say_what_was_dropped(before, sent)
        console().print(comparison)

    def set_turns(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.outcome = None

    def switch(self, adapter: str | None) -> None:
        if adapter is not None:
            self.responder.check(adapter)
        self.conversation = replace(self.conversation, adapter=adapter)

    def _receive(self, pieces: Pieces, question: str, sent: Conversation) -> Outcome | None:
        reasoning = ""
        said = ""
        outcome = None
        try:
            with answer_writer() as write, closing(ThoughtPrinter()) as thought:
                for piece in pieces:
                    if isinstance(piece, Outcome):
                        outcome = piece
                    elif isinstance(piece, Thought):
                        reasoning += piece.text
                        thought.write(piece.text)
                    else:
                        thought.close()
                        said += piece
                        write(piece)
        finally:
            # What was shown is part of the conversation, even if it was cut short.
            if reasoning or said or outcome:
                self.conversation = sent.with_turn(question, said, reasoning or None)
                self.outcome = outcome
        return outcome


def excerpt(text: str) -> str:
    line = " ".join(text.split())
    return f'"{line}"' if len(line) <= 60 else f'"{line[:57]}..."'


def _say_what_was_dropped(before: Conversation, sent: Conversation) -> None:
    numbers = range(before.dropped, sent.dropped)
    if not numbers:
        return
    listed = numbers[:_MOST_DROPS_LISTED]
    lines = [f"turn {number + 1}: {excerpt(sent.turns[number].question)}" for number in listed]
    if len(numbers) > _MOST_DROPS_LISTED:
        lines.append(f"and the turns up to {sent.dropped}")
    heading = "The chat has outgrown the context. Dropped from the prompt, though /save keeps them:"
    note(heading + "\n" + textwrap.indent("\n".join(lines), "  "), style="yellow")


def _say_how_it_ended(outcome: Outcome, sent: Conversation) -> None:
    if outcome.finish_reason == "length":
        note_cut(outcome.new_tokens, sent.max_tokens, "/set max_tokens changes that.")
    note(f"{adapter_label(sent.adapter)}: {outcome}")
