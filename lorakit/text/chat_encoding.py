"""Tokenises a chat's prompt so that only the template can start or end a turn."""

import secrets
import sys
from dataclasses import replace
from itertools import groupby

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import ContextOverflowError, RequestError
from lorakit.text.chat_prompt import ChatPrompt
from lorakit.text.encoding import check_length_by, one_huge_text_at_a_time, tokenize
from lorakit.text.masking import NO_MASK

TokenSpan = tuple[int, int, int]  # a token's id, and where it starts and ends in the text


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, prompt: ChatPrompt, add_special_tokens: bool, most_tokens: int
) -> list[int]:
    """The tokenizer's own ids, except that a turn marker inside a message is spelled out as plain text."""
    if not tokenizer.is_fast:
        text = prompt.text
        if text != prompt.masked_text:
            raise RequestError(
                "A message holds a token by which the chat template marks turns, and this tokenizer cannot keep it "
                "as plain text. Leave it out, or give the model a tokenizer.json."
            )
        return list(tokenize(tokenizer, text, add_special_tokens)["input_ids"])

    def count_tokens(masked_window: str) -> int:
        return len(_encode(tokenizer, replace(prompt, masked_text=masked_window), False, sys.maxsize))

    # Rendering counted each forged marker as one token, and may have dropped text that a mask keeps.
    if prompt.mask is not NO_MASK:
        check_length_by(count_tokens, prompt.masked_text, most_tokens)
    return _encode(tokenizer, prompt, add_special_tokens, most_tokens)


def _encode(
    tokenizer: PreTrainedTokenizerBase, prompt: ChatPrompt, add_special_tokens: bool, most_tokens: int
) -> list[int]:
    encoded = tokenize(tokenizer, prompt.text, add_special_tokens, with_offsets=True)
    pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    spans = [(token, start, end) for token, (start, end) in pairs]
    if any(_is_forged(span, prompt) for span in spans if span[0] in prompt.markers):
        return _spell_out_forged(tokenizer, prompt, spans, most_tokens)
    return list(encoded["input_ids"])


def _is_forged(span: TokenSpan, prompt: ChatPrompt) -> bool:
    """Going by the token also catches a look-alike that the tokenizer normalises into a marker."""
    token, start, end = span
    if token not in prompt.markers:
        return False
    if start == end:  # the tokenizer added it by itself
        return False
    return prompt.markers[token].strip() not in prompt.masked_text[start:end]


def _spell_out_forged(
    tokenizer: PreTrainedTokenizerBase, prompt: ChatPrompt, spans: list[TokenSpan], most_tokens: int
) -> list[int]:
    """A tokenizer encodes each stretch between two added tokens apart, so only those with a forgery change."""
    added = tokenizer.added_tokens_decoder
    plain = _PlainEncoder(tokenizer.backend_tokenizer, prompt.markers)
    text = prompt.text

    def is_boundary(span: TokenSpan) -> bool:
        return span[0] in added and not _is_forged(span, prompt)

    tokens: list[int] = []
    passed = 0
    for _, group in groupby(spans, is_boundary):
        stretch = list(group)
        if any(_is_forged(span, prompt) for span in stretch):
            start, end = _between_neighbours(spans, passed, passed + len(stretch), len(text))
            check_length_by(plain.count_tokens, text[start:end], most_tokens)
            tokens += plain.encode(text[start:end], starts_prompt=start == 0)
        else:
            tokens += [token for token, _, _ in stretch]
        passed += len(stretch)
        if len(tokens) > most_tokens and passed < len(spans):
            raise ContextOverflowError(
                f"A prompt of over {len(tokens)} tokens cannot fit: the limit is {most_tokens}. Shorten it.",
                prompt_tokens=len(tokens) + len(spans) - passed,
                limit=most_tokens,
            )
    return tokens


def _between_neighbours(spans: list[TokenSpan], first: int, stop: int, text_length: int) -> tuple[int, int]:
    """Where the text of spans[first:stop] lies. Their own offsets may leave out white space at its edges."""
    start = spans[first - 1][2] if first > 0 else 0
    if stop < len(spans):
        _, next_start, next_end = spans[stop]
        if next_start < next_end:
            return start, next_start
    return start, text_length


class _PlainEncoder:
    """The same tokenizer without its added tokens. It shares the vocabulary, so it is cheap to make."""

    def __init__(self, original: Tokenizer, markers: dict[int, str]) -> None:
        self._markers = markers
        self._tokenizer = Tokenizer(original.model)
        self._tokenizer.normalizer = original.normalizer
        self._tokenizer.pre_tokenizer = original.pre_tokenizer
        # Some tokenizers put a space before a text, but not before what follows an added token.
        # This one leads those.
        self._lead = f"<{secrets.token_hex(16)}>"
        self._tokenizer.add_tokens([AddedToken(self._lead, normalized=False)])

    def count_tokens(self, text: str) -> int:
        return len(self.encode(text, starts_prompt=False))

    def encode(self, text: str, starts_prompt: bool) -> list[int]:
        led = text if starts_prompt else self._lead + text
        with one_huge_text_at_a_time(text):
            (encoding,) = self._tokenizer.encode_batch([led])  # which releases the GIL
        tokens = encoding.ids if starts_prompt else encoding.ids[1:]
        return [piece for token in tokens for piece in self._without_marker(token)]

    def _without_marker(self, token: int) -> list[int]:
        """A SentencePiece vocabulary has the markers among its ordinary pieces too."""
        if token not in self._markers:
            return [token]
        model = self._tokenizer.model
        characters = model.id_to_token(token)
        return [piece.id for character in characters for piece in model.tokenize(character)]
