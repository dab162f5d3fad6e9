"""The `choices` of OpenAI's replies. One piece makes one choice, of a whole reply or of a chunk."""

import codecs
from collections import Counter
from typing import Protocol

from lorakit.server.protocols.openai.bodies import ChatBody, CompletionBody
from lorakit.server.service.protocol import Json, Piece, Token


class Choices(Protocol):
    id_prefix: str
    object: str

    def opening(self) -> list[Json]:
        """What a stream sends before any piece."""

    def of(self, piece: Piece) -> Json | None:
        """None if a chunk would say nothing."""


class TextChoices:
    id_prefix = "cmpl"
    object = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._prompts = body.prompts
        self._offsets: Counter[int] = Counter()
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}

    def opening(self) -> list[Json]:
        return []

    def of(self, piece: Piece) -> Json | None:
        delta, is_scored = piece.delta, self._body.logprobs is not None
        text = self._echo(piece) + delta.text
        if not (text or is_scored or delta.completion):
            return None
        logprobs = self._logprobs(delta.index, [*piece.prompt, *piece.tokens]) if is_scored else None
        reason = delta.completion.finish_reason if delta.completion else None
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _echo(self, piece: Piece) -> str:
        prompt = self._prompts[piece.delta.index // self._body.n]
        if piece.prompt and isinstance(prompt, str):
            return prompt
        return b"".join(token.spelling for token in piece.prompt).decode(errors="replace")

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else _likeliest(token) for token in tokens],
            "text_offset": [self._advance(index, token) for token in tokens],
        }

    def _advance(self, index: int, token: Token) -> int:
        """Where the token starts in the text. Tokens that share a character share its offset."""
        if index not in self._decoders:
            self._decoders[index] = codecs.getincrementaldecoder("utf-8")("replace")
        start = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].decode(token.spelling))
        return start


class ChatChoices:
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody) -> None:
        self._body = body
        self.object = "chat.completion.chunk" if body.stream else "chat.completion"

    def opening(self) -> list[Json]:
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **empty} for index in range(self._body.n)]

    def of(self, piece: Piece) -> Json | None:
        delta = piece.delta
        if not (delta.text or piece.tokens or delta.completion):
            return None
        reason, calls = (done.finish_reason, done.tool_calls) if (done := delta.completion) else (None, [])
        shape = (
            {"delta": _addition(delta.text, calls)} if self._body.stream else {"message": _message(delta.text, calls)}
        )
        logprobs = {"content": [_scored_with_others(token) for token in piece.tokens]} if piece.tokens else None
        ending = "tool_calls" if calls and reason == "stop" else reason
        return {"index": delta.index, **shape, "logprobs": logprobs, "finish_reason": ending}


def _message(text: str, calls: list[Json]) -> Json:
    said = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
    return {"role": "assistant", **said}


def _addition(text: str, calls: list[Json]) -> Json:
    numbered = [{"index": index, **call} for index, call in enumerate(calls)]
    return {name: value for name, value in (("content", text), ("tool_calls", numbered)) if value}


def _name(token: Token) -> str:
    """Part of a character is spelt as at OpenAI, so that two such tokens do not share a key."""
    try:
        return token.spelling.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def _likeliest(token: Token) -> dict[str, float | None]:
    """The chosen token is always there. Of two that are spelt alike, the likelier is kept."""
    likeliest: dict[str, float | None] = {}
    for each in (*token.alternatives, token):
        likeliest.setdefault(_name(each), each.logprob)
    return likeliest


def _scored_with_others(token: Token) -> Json:
    return _scored(token) | {"top_logprobs": [_scored(each) for each in token.alternatives]}


def _scored(token: Token) -> Json:
    return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.spelling)}
