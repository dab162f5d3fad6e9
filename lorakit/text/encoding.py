"""Tokenises text within a bound on the number of tokens.

A tokenizer needs hundreds of bytes for each character, and aborts the process when memory runs out.
So a long text is first counted in small windows, and is tokenised whole only if it may fit. The GIL
is released in both.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import chain

from transformers import BatchEncoding, PreTrainedTokenizerBase

from lorakit.base.checks import Checker
from lorakit.base.errors import ContextOverflowError, RequestError

# In characters.
_WINDOW = 2**14
_OVERLAP = 256  # more than a token's length
_SHORT_TEXT = 2 * _WINDOW
_HUGE_TEXT = 2**20

# In tokens: how far counting in windows may overshoot, at each cut and at the open end of the last window.
_SLACK_AT_A_CUT = 4
_SLACK_AT_THE_END = 4 * _OVERLAP

_check = Checker(RequestError)
_huge_text_lock = threading.Lock()


def check_length(tokenizer: PreTrainedTokenizerBase, text: str, most_tokens: int) -> None:
    """Refuses a text that surely has more than `most_tokens`. One that passes may still have a few too many."""

    def count_tokens(window: str) -> int:
        return len(tokenizer.encode(window, add_special_tokens=False, verbose=False))

    _check.text("The prompt", text)
    longest_token = _longest_token(tokenizer) if len(text) > _HUGE_TEXT else None
    check_length_by(count_tokens, text, most_tokens, longest_token)


def _longest_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """In characters. One id at a time, since `get_vocab` takes tens of megabytes and holds the GIL."""
    ids = chain(range(tokenizer.vocab_size), tokenizer.added_tokens_decoder)
    return max(len(tokenizer.convert_ids_to_tokens(token) or "") for token in ids)


def check_length_by(
    count_tokens: Callable[[str], int], text: str, most_tokens: int, longest_token: int | None = None
) -> None:
    """With the characters of the `longest_token`, the part that has not been read counts too."""
    if len(text) <= _SHORT_TEXT:
        return
    # A run of spaces has so few tokens that megabytes of it must be counted, but its windows are all the same.
    count_tokens = lru_cache(maxsize=256)(count_tokens)
    total = 0
    for start in range(0, len(text), _WINDOW):
        # A cut splits a token into several. The overlap is cut at the same places as the two
        # windows that share it, so taking its tokens away also takes those extra ones away.
        overlap = text[max(start - _OVERLAP, 0) : start]
        window = text[start : start + _WINDOW]
        total += count_tokens(overlap + window) - count_tokens(overlap) - _SLACK_AT_A_CUT
        read = start + len(window)
        fewest = total
        if longest_token:
            fewest += (len(text) - read) // longest_token
        if fewest > most_tokens + _SLACK_AT_THE_END:
            estimate = max(fewest, total * len(text) // read)
            raise ContextOverflowError(
                f"A prompt of {len(text)} characters cannot fit: it has about {estimate} tokens, ",
                f"and the limit is {most_tokens}. Shorten it.",
                prompt_tokens=estimate,
                limit=most_tokens,
            )


def tokenize(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool, with_offsets: bool = False
) -> BatchEncoding:
    """For a text that has passed `check_length`."""
    with one_huge_text_at_a_time(text):
        encoded: BatchEncoding = tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=with_offsets,
            return_attention_mask=False,
            verbose=False,
        )
    return encoded


def one_huge_text_at_a_time(text: str) -> AbstractContextManager[object]:
    """Megabytes of very long tokens can fit a context. Several such texts at once could use up the memory."""
    return _huge_text_lock if len(text) > _HUGE_TEXT else nullcontext()
