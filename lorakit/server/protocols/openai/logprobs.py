"""The `logprobs` of a choice, which completions and chats lay out differently."""

from collections.abc import Callable, Iterator
from itertools import chain

from lorakit.server.http.json_chunks import LazyList
from lorakit.server.service.protocol import Json, Piece
from lorakit.server.service.tokens import Token

Naming = Callable[[Token], str]


def by_text(token: Token) -> str:
    """Part of a character is written as at OpenAI, so that two such tokens do not share a key."""
    try:
        return token.utf8.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)


def by_id(token: Token) -> str:
    """As in vLLM."""
    return f"token_id:{token.id}"


def text_logprobs(piece: Piece, name_of: Naming) -> Json:
    def chosen() -> Iterator[Token]:
        return chain(piece.prompt.without_alternatives(), piece.tokens.without_alternatives())

    return {
        "tokens": LazyList(name_of(token) for token in chosen()),
        "token_logprobs": LazyList(token.logprob for token in chosen()),
        "top_logprobs": LazyList(_likeliest(token, name_of) for token in chain(piece.prompt, piece.tokens)),
    }


def chat_logprobs(piece: Piece, name_of: Naming) -> Json:
    def entry(token: Token) -> Json:
        return {"token": name_of(token), "logprob": token.logprob, "bytes": list(token.utf8)}

    def with_alternatives(token: Token) -> Json:
        return entry(token) | {"top_logprobs": [entry(each) for each in token.alternatives]}

    return {"content": LazyList(with_alternatives(token) for token in piece.tokens)}


def _likeliest(token: Token, name_of: Naming) -> dict[str, float | None] | None:
    """The chosen token is always there. Of two that have the same name, the likelier is kept."""
    if token.logprob is None:
        return None
    likeliest: dict[str, float | None] = {}
    for each in (*token.alternatives, token):
        likeliest.setdefault(name_of(each), each.logprob)
    return likeliest
