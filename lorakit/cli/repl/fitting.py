"""Makes a conversation fit the context by leaving out its oldest turns."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from lorakit.base.errors import LorakitError
from lorakit.cli.repl.conversation import Conversation, Messages, Settings

_Result = TypeVar("_Result")

# A server tells a prompt's length and its own limit only in its refusal, which is the engine's word for word.
_REFUSAL = re.compile(r"A prompt of (\d+) (tokens|characters) .* holds (\d+)")
_TOKEN_CHARACTERS = 4


def send_fitted(
    conversation: Conversation, question: str, send: Callable[[Messages, Settings], _Result]
) -> tuple[_Result, Conversation]:
    """Send until it is accepted. Gives the result, and the conversation as it was sent."""
    max_tokens = conversation.max_tokens
    while True:
        try:
            settings = conversation.settings | {"max_tokens": max_tokens}
            return send(conversation.messages(question), settings), conversation
        except LorakitError as error:
            if not (numbers := _REFUSAL.search(str(error))):
                raise
            # A text far too long is refused before it is tokenised.
            prompt_tokens = int(numbers[1]) // (1 if numbers[2] == "tokens" else _TOKEN_CHARACTERS)
            limit = int(numbers[3])
            is_chosen = "max_tokens" in conversation.settings
            reserve = max_tokens if is_chosen else min(conversation.max_tokens, limit // 4)
            room = limit - prompt_tokens
            if room < reserve and conversation.dropped < len(conversation.turns):
                # Each drop costs the cached prefix, so make room for a few more turns at once.
                share = (reserve - room + limit // 8) / prompt_tokens
                conversation, max_tokens = _drop(conversation, question, share), conversation.max_tokens
            elif not is_chosen and 0 < room < max_tokens:
                max_tokens = room
            else:
                raise


def _drop(conversation: Conversation, question: str, share: float) -> Conversation:
    """Without at least one more turn, and about this share of the text."""
    kept = conversation.turns[conversation.dropped :]
    texts = [conversation.system or "", question, *(turn.question + turn.answer for turn in kept)]
    characters = share * sum(map(len, texts))
    dropped = conversation.dropped
    for turn in conversation.turns[dropped:]:
        dropped += 1
        characters -= len(turn.question) + len(turn.answer)
        # The newest turn matters most, so it goes only after a try with it alone.
        if characters <= 0 or dropped == len(conversation.turns) - 1:
            break
    return replace(conversation, dropped=dropped)
