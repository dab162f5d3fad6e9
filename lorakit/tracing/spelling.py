"""The text of single tokens. It is kept as bytes, since a token may hold part of a character."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from lorakit.request import Completion

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


class Vocabulary:
    """Asks the tokenizer once for each token. Without one, it knows the `pieces` that a file gave it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.pieces: dict[int, bytes] = {}
        self._tokenizer = tokenizer
        # Some tokenizers drop the space before the first token, so each is decoded after this one.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False) if tokenizer is not None else []

    def piece(self, token: int) -> bytes:
        if token not in self.pieces and self._tokenizer is not None:
            self.pieces[token] = _bytes_of(self._tokenizer, self._anchor, token)
        return self.pieces.get(token, f"<{token}>".encode())

    def spell(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")


def spell_scored(
    tokenizer: PreTrainedTokenizerBase, result: Completion | list[Completion]
) -> Completion | list[Completion]:
    """Gives `token_texts` to the answers that have `logprobs`, which mean little without them."""
    answers = result if isinstance(result, list) else [result]
    if all(answer.logprobs is None for answer in answers):
        return result
    vocabulary = Vocabulary(tokenizer)
    spelled = [answer if answer.logprobs is None else with_token_texts(answer, vocabulary) for answer in answers]
    return spelled if isinstance(result, list) else spelled[0]


def with_token_texts(completion: Completion, vocabulary: Vocabulary) -> Completion:
    """Share `text` out among the tokens. An end token and those of a stop string get none."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text, start, texts = completion.text, 0, []
    for token in completion.token_ids:
        piece = decoder.decode(vocabulary.piece(token))
        if start == 0 and not text.startswith(" "):
            piece = piece.removeprefix(" ")
        share = text[start : start + len(piece)]
        texts.append(share if piece.startswith(share) else "")
        start += len(texts[-1])
    if texts:
        texts[-1] += text[start:]
    return replace(completion, token_texts=texts)


def _bytes_of(tokenizer: PreTrainedTokenizerBase, anchor: list[int], token: int) -> bytes:
    before, after = (
        str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False)) for tokens in (anchor, [*anchor, token])
    )
    text = after[len(before) :]
    if "\N{REPLACEMENT CHARACTER}" in text:
        name = str(tokenizer.convert_ids_to_tokens(token))
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        if all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
    return text.encode()
