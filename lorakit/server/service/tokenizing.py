"""What replies need from a tokenizer: the bytes of tokens, and their places in a text."""

from array import array
from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.server import limits
from lorakit.server.service.tokens import Tokens, TokenSpans
from lorakit.text.encoding import check_length, tokenize
from lorakit.tracing.vocabulary import Vocabulary


class TokenDecoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def decode(
        self,
        ids: list[int],
        logprobs: Sequence[float | None] | None = None,
        top_logprobs: Sequence[dict[int, float] | None] | None = None,
    ) -> Tokens:
        distinct = set(ids)
        for likeliest in top_logprobs or ():
            distinct.update(likeliest or ())
        utf8_by_id = {token: self._vocabulary.piece(token) for token in distinct}
        return Tokens(ids, logprobs or (), top_logprobs or (), utf8_by_id, self._special_ids & distinct)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        added_tokens = self.tokenizer.added_tokens_decoder
        return frozenset(token for token, added in added_tokens.items() if added.special)


def check_text_to_tokenize(tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    """For text that the context does not bound."""
    most_characters = limits.MOST_CHARACTERS_TO_TOKENIZE
    Checker(RequestError).whole("The number of characters to tokenise", len(text), 0, most_characters)
    check_length(tokenizer, text, limits.MOST_TOKENS_TO_TOKENIZE)


def last_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> list[int]:
    check_text_to_tokenize(tokenizer, text)
    return list(tokenize(tokenizer, text, add_special_tokens=True)["input_ids"][-count:])


def token_spans(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = True) -> TokenSpans:
    if not tokenizer.is_fast:
        raise RequestError("This tokenizer cannot tell where its tokens are in a text, since it has no tokenizer.json.")
    encoded = tokenize(tokenizer, text, add_special_tokens, with_offsets=True)
    spans = encoded["offset_mapping"]
    return TokenSpans(
        ids=array("I", encoded["input_ids"]),
        starts=array("I", (start for start, _ in spans)),
        stops=array("I", (stop for _, stop in spans)),
    )


def prompt_offsets(tokenizer: PreTrainedTokenizerBase, text: str, ids: list[int]) -> list[int] | None:
    """Where each of a prompt's `ids` starts in its `text`, or None if the tokenizer cannot tell.

    Decoding the tokens would not do: a tokenizer may add tokens or a space, and may normalise the text.
    """
    if not tokenizer.is_fast:
        return None
    for add_special_tokens in (True, False):  # a vision model's prompt gets none if it has its own
        spans = token_spans(tokenizer, text, add_special_tokens)
        if list(spans.ids) == ids:
            return _starts(spans, text)
    return None


def _starts(spans: TokenSpans, text: str) -> list[int]:
    starts = []
    covered = 0  # how much of the text the tokens so far stand for
    for start, stop in zip(spans.starts, spans.stops, strict=True):
        if stop == 0:  # the tokenizer added it, so it stands for no text
            start = covered
        while start > covered and text[start - 1].isspace():  # some tokenizers leave a token's space out of its span
            start -= 1
        starts.append(start)
        covered = max(covered, stop)
    return starts
