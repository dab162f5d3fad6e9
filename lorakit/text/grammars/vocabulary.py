"""A tokenizer's tokens as llguidance spells them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLTokenizer


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: LLTokenizer
    control_tokens: Mapping[str, int]
    size: int  # without the tokens that the compiler adds

    def bytes_of(self, token: int) -> bytes | None:
        """None for a control token. A model may have rows past its tokenizer, which spell nothing."""
        if token >= self.size:
            return b""
        if self.tokenizer.is_special_token(token):
            return None
        return self.tokenizer.decode_bytes([token])

    def tokens_of(self, text: bytes) -> list[int]:
        return self.tokenizer.tokenize_bytes(text) if text else []

    def first_token(self, text: str, width: int) -> int:
        """The longest with which `text` starts, among the first `width` tokens."""
        candidates = [token for written, token in self.control_tokens.items() if text.startswith(written)]
        candidates += self.tokenizer.greedy_tokenize(text)[:1]
        fitting = (token for token in candidates if token < width)
        return next(fitting, self.tokens_of(text[0].encode())[-1])
