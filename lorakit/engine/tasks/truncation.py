"""Cuts a text to a number of tokens, as a tokenizer does with `truncation=True`."""

from transformers import PreTrainedTokenizerBase

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.text.encoding import tokenize

# Cutting the characters changes the tokens at the cut, so it must lie well beyond those kept.
_MARGIN_TOKENS = 256
_CHARACTERS_A_TOKEN = 4  # a first guess

_check = Checker(RequestError)


def first_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> list[int]:
    """Any end token that the tokenizer adds stays, since a model may pool there.

    The tokenizer's own truncation would change a setting that other threads share, and read all of a huge text.
    """
    _check.text("The text", text)
    characters = _CHARACTERS_A_TOKEN * (count + _MARGIN_TOKENS)
    while True:
        tokens: list[int] = tokenize(tokenizer, text[:characters], add_special_tokens=True)["input_ids"]
        if characters >= len(text) or len(tokens) > count + _MARGIN_TOKENS:
            break
        characters *= 2
    if len(tokens) <= count:
        return tokens
    closing = _closing_tokens(tokenizer)
    if len(closing) >= count:
        raise RequestError(f"truncate_prompt_tokens={count} leaves no room for the text.")
    return tokens[: count - len(closing)] + closing


def _closing_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    last_of_text = tokenize(tokenizer, "a", add_special_tokens=False)["input_ids"][-1]
    framed: list[int] = tokenize(tokenizer, "a", add_special_tokens=True)["input_ids"]
    return framed[framed.index(last_of_text) + 1 :]
