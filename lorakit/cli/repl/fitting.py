"""Makes a conversation fit the context by leaving out its oldest turns."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from lorakit.base.errors import ContextOverflowError
from lorakit.cli.repl.conversation import Conversation, Messages, Settings

_Result = TypeVar("_Result")


def send_fitted(
    conversation: Conversation, question: str, send: Callable[[Messages, Settings], _Result]
) -> tuple[_Result, Conversation]:
    """Send until it is accepted. Gives the result, and the conversation as it was sent.

    Only the engine can count a prompt's tokens, and it tells the count and its limit when it refuses one.
    """
    is_chosen = "max_tokens" in conversation.settings  # then it is never shortened
    max_tokens = conversation.max_tokens
    while True:
        try:
            settings = conversation.settings | {"max_tokens": max_tokens}
            return send(conversation.messages(question), settings), conversation
        except ContextOverflowError as overflow:
            left = overflow.limit - overflow.prompt_tokens
            needed = max_tokens if is_chosen else min(conversation.max_tokens, overflow.limit // 4)
            if left < needed and conversation.dropped < len(conversation.turns):
                # Each drop costs the cached prefix, so make room for a few more turns at once.
                to_free = needed - left + overflow.limit // 8
                conversation = _drop(conversation, question, to_free / overflow.prompt_tokens)
                max_tokens = conversation.max_tokens
            elif not is_chosen and 0 < left < max_tokens:
                max_tokens = left
            else:
                raise


def _drop(conversation: Conversation, question: str, share: float) -> Conversation:
    """Without at least one more turn, and about this share of the text."""
    sizes = [len(turn.question) + len(turn.answer) for turn in conversation.turns[conversation.dropped :]]
    total = len(conversation.system or "") + len(question) + sum(sizes)
    to_drop = share * total
    dropped = conversation.dropped
    for size in sizes:
        dropped += 1
        to_drop -= size
        # The newest turn matters most, so it goes only after a try with it alone.
        if to_drop <= 0 or dropped == len(conversation.turns) - 1:
            break
    return replace(conversation, dropped=dropped)
