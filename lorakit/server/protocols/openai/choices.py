"""The `choices` of OpenAI's replies. One piece makes one choice, of a whole reply or of a chunk."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from itertools import chain
from typing import Protocol

from lorakit.server.http.json_chunks import LazyList
from lorakit.server.protocols.alignment import text_offsets, with_their_text
from lorakit.server.protocols.openai.bodies import ChatBody, CompletionBody
from lorakit.server.service.protocol import Json, Piece
from lorakit.server.service.tokens import Token


class Choices(Protocol):
    id_prefix: str
    object_name: str

    def whole(self, answer: Piece) -> Json:
        """The choice of a reply that is not streamed."""

    def stream(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        """The choice of each chunk."""


class TextChoices:
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._is_scored = body.logprobs is not None

    def whole(self, answer: Piece) -> Json:
        return self._choice(answer, characters_before=0)

    async def stream(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        if self._is_scored:  # an offset cannot be told until it is known whether a stop string cuts the text
            pieces = with_their_text(pieces)
        characters_sent: Counter[int] = Counter()
        async for piece in pieces:
            index = piece.delta.index
            choice = self._choice(piece, characters_sent[index])
            characters_sent[index] += len(choice["text"])
            if choice["text"] or self._is_scored or piece.delta.completion:
                yield choice

    def _choice(self, piece: Piece, characters_before: int) -> Json:
        delta = piece.delta
        echo = self._echo(piece)
        logprobs = None
        if self._is_scored:
            offsets = (characters_before + offset for offset in _offsets(piece, echo))
            logprobs = _text_logprobs(piece) | {"text_offset": LazyList(offsets)}
        return {
            "index": delta.index,
            "text": echo + delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.completion.finish_reason if delta.completion else None,
        }

    def _echo(self, piece: Piece) -> str:
        if not piece.prompt:
            return ""
        prompt = self._body.prompts[piece.delta.index // self._body.n]
        return prompt if isinstance(prompt, str) else piece.prompt.decode(skip_special=False)


def _offsets(piece: Piece, echo: str) -> Iterator[int]:
    if piece.prompt_offsets is None:
        yield from text_offsets(piece.prompt.without_alternatives(), echo)
    else:
        yield from piece.prompt_offsets
    for offset in text_offsets(piece.tokens.without_alternatives(), piece.delta.text):
        yield len(echo) + offset


def _text_logprobs(piece: Piece) -> Json:
    def chosen() -> Iterator[Token]:
        return chain(piece.prompt.without_alternatives(), piece.tokens.without_alternatives())

    return {
        "tokens": LazyList(_token_name(token) for token in chosen()),
        "token_logprobs": LazyList(token.logprob for token in chosen()),
        "top_logprobs": LazyList(_likeliest(token) for token in chain(piece.prompt, piece.tokens)),
    }


def _likeliest(token: Token) -> dict[str, float | None] | None:
    """The chosen token is always there. Of two that have the same name, the likelier is kept."""
    if token.logprob is None:
        return None
    likeliest: dict[str, float | None] = {}
    for each in (*token.alternatives, token):
        likeliest.setdefault(_token_name(each), each.logprob)
    return likeliest


class ChatChoices:
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody) -> None:
        self._answers = body.n
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"

    def whole(self, answer: Piece) -> Json:
        message: Json = {"role": "assistant", "content": answer.delta.text}
        calls = _tool_calls(answer)
        if calls:
            message["content"] = answer.delta.text or None
            message["tool_calls"] = calls
        return _chat_choice(answer, "message", message)

    async def stream(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        for index in range(self._answers):
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        async for piece in pieces:
            addition: Json = {}
            if piece.delta.text:
                addition["content"] = piece.delta.text
            calls = _tool_calls(piece)
            if calls:
                addition["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
            if addition or piece.tokens or piece.delta.completion:
                yield _chat_choice(piece, "delta", addition)


def _tool_calls(piece: Piece) -> list[Json]:
    completion = piece.delta.completion
    return completion.tool_calls if completion else []


def _chat_choice(piece: Piece, key: str, message: Json) -> Json:
    completion = piece.delta.completion
    reason: str | None = completion.finish_reason if completion else None
    if reason == "stop" and _tool_calls(piece):
        reason = "tool_calls"
    logprobs = None
    if piece.tokens:
        logprobs = {"content": LazyList(_entry_with_alternatives(token) for token in piece.tokens)}
    return {"index": piece.delta.index, key: message, "logprobs": logprobs, "finish_reason": reason}


def _entry_with_alternatives(token: Token) -> Json:
    return _entry(token) | {"top_logprobs": [_entry(each) for each in token.alternatives]}


def _entry(token: Token) -> Json:
    return {"token": _token_name(token), "logprob": token.logprob, "bytes": list(token.utf8)}


def _token_name(token: Token) -> str:
    """Part of a character is written as at OpenAI, so that two such tokens do not share a key."""
    try:
        return token.utf8.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
