"""Matches tokens with the text that a reply returns, which is not simply all of them decoded.

That text may lack special tokens, a first space and a stop string. A stream also holds text back.
"""

import codecs
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from dataclasses import replace

from lorakit.server.service.protocol import Piece
from lorakit.server.service.tokens import Token

_BROKEN = "\N{REPLACEMENT CHARACTER}"


def text_offsets(tokens: Iterable[Token], text: str) -> Iterator[int]:
    """Where each token starts in `text`. One that is not in it gets the place where it would be.

    Tokens that share a character share its offset.
    """
    # Tokenizers differ in how many marks they write for broken bytes, so only whole characters are matched.
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    position = 0
    for token in tokens:
        if token.is_special and not text.startswith(token.text, position):
            yield position
            continue
        characters = decoder.decode(token.utf8)
        if characters:
            position = _skip_broken(text, position, characters[0])
        yield position
        for character in characters:
            position = _skip_broken(text, position, character)
            if text.startswith(character, position):
                position += 1


def _skip_broken(text: str, position: int, expected: str) -> int:
    while expected != _BROKEN and text.startswith(_BROKEN, position):
        position += 1
    return position


async def with_their_text(pieces: AsyncIterator[Piece]) -> AsyncGenerator[Piece, None]:
    """Joins the pieces of an answer until the engine releases their tokens' text, which may begin a stop string."""
    waiting: dict[int, Piece] = {}
    async for piece in pieces:
        index = piece.delta.index
        if index in waiting:
            piece = _join(waiting.pop(index), piece)
        if not piece.delta.completion and _is_held_back(piece):
            waiting[index] = piece
        else:
            yield piece


def _join(earlier: Piece, later: Piece) -> Piece:
    text = earlier.delta.text + later.delta.text
    delta = replace(later.delta, text=text, token_ids=earlier.delta.token_ids + later.delta.token_ids)
    return replace(earlier, delta=delta, tokens=earlier.tokens + later.tokens)


def _is_held_back(piece: Piece) -> bool:
    text = piece.delta.text
    decoded = piece.tokens.decode(skip_special=True)
    if not decoded.startswith(text):  # some tokenizers drop the space before an answer's first word
        decoded = decoded.removeprefix(" ")
    return decoded != text and decoded.startswith(text)
