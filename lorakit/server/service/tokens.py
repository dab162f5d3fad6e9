"""Tokens as replies need them. A reply can have millions, so they are kept in columns, and not as an object each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

# JSON has no infinity. This is what OpenAI sends in its place.
_LOWEST_LOGPROB = -9999.0


@dataclass(slots=True)
class Token:
    id: int
    utf8: bytes  # which may be only part of a character
    is_special: bool
    logprob: float | None = None
    alternatives: Sequence[Token] = ()  # the likeliest at its position, in order

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Tokens:
    """A run of tokens. Iterating makes each `Token` only when it is reached."""

    ids: Sequence[int] = ()
    logprobs: Sequence[float | None] = ()  # this and the next are empty unless they were asked for
    top_logprobs: Sequence[dict[int, float] | None] = ()
    utf8_by_id: dict[int, bytes] = field(default_factory=dict)
    special_ids: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Token]:
        for token_id, logprob, likeliest in zip_longest(self.ids, self.logprobs, self.top_logprobs):
            token = self._token(token_id, logprob)
            if likeliest:
                token.alternatives = [self._token(*alternative) for alternative in likeliest.items()]
            yield token

    def __add__(self, later: Tokens) -> Tokens:
        return Tokens(
            [*self.ids, *later.ids],
            [*self.logprobs, *later.logprobs],
            [*self.top_logprobs, *later.top_logprobs],
            self.utf8_by_id | later.utf8_by_id,
            self.special_ids | later.special_ids,
        )

    def without_alternatives(self) -> Tokens:
        """These are quicker to go through."""
        return Tokens(self.ids, self.logprobs, (), self.utf8_by_id, self.special_ids)

    def decode(self, *, skip_special: bool) -> str:
        skipped = self.special_ids if skip_special else frozenset()
        parts = [self.utf8_by_id[token_id] for token_id in self.ids if token_id not in skipped]
        return b"".join(parts).decode(errors="replace")

    def _token(self, token_id: int, logprob: float | None) -> Token:
        if logprob is not None:
            logprob = max(logprob, _LOWEST_LOGPROB)
        return Token(token_id, self.utf8_by_id[token_id], token_id in self.special_ids, logprob)


NO_TOKENS = Tokens()


@dataclass(frozen=True)
class TokenSpans:
    """The tokens of a text, and at which of its characters each starts and stops."""

    ids: Sequence[int]
    starts: Sequence[int]
    stops: Sequence[int]
