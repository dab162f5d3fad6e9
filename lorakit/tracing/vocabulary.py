"""The text of single tokens. It is kept as bytes, since a token may hold part of a character."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """Asks the tokenizer once for each token. Without one, it knows only a file's `pieces`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.pieces: dict[int, bytes] = {}
        self._tokenizer = tokenizer
        # Some tokenizers drop the space before the first token, so each is decoded after this one.
        self._anchor: list[int] = []
        if tokenizer is not None:
            self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def piece(self, token: int) -> bytes:
        if token not in self.pieces and self._tokenizer is not None:
            self.pieces[token] = _bytes_of(self._tokenizer, self._anchor, token)
        return self.pieces.get(token, f"<{token}>".encode())

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")


def _bytes_of(tokenizer: PreTrainedTokenizerBase, anchor: list[int], token: int) -> bytes:
    before = str(tokenizer.decode(anchor, clean_up_tokenization_spaces=False))
    after = str(tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False))
    text = after[len(before) :]
    if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character, so read the token's own name
        name = str(tokenizer.convert_ids_to_tokens(token))
        byte_fallback = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
        if byte_fallback:
            return bytes.fromhex(byte_fallback[1])
        if all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
    return text.encode()
