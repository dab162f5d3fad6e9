"""Which special tokens an answer's text shows."""

from functools import partial

from transformers import PreTrainedTokenizerBase

from lorakit.base.settings import Sampling
from lorakit.text.stream import Decode
from lorakit.text.tokenizer import ChatTokenizer


def answer_decoder(chat_tokenizer: ChatTokenizer, sampling: Sampling, markup_tokens: tuple[str, ...] = ()) -> Decode:
    """`markup_tokens` are kept in any case, for a parser to read."""
    tokenizer = chat_tokenizer.tokenizer
    shown = shown_tokens(chat_tokenizer, sampling)
    if not shown and not markup_tokens:
        return partial(decode, tokenizer, skip_special=True)
    skipped = {
        token
        for token, content in special_tokens(tokenizer).items()
        if token not in shown and content not in markup_tokens
    }

    def decode_kept(tokens: list[int]) -> str:
        kept = [token for token in tokens if token not in skipped]
        return decode(tokenizer, kept, skip_special=False)

    return decode_kept


def shown_tokens(chat_tokenizer: ChatTokenizer, sampling: Sampling) -> frozenset[int]:
    """The special tokens that the caller gets to see. One that ends the answer is never among them."""
    shown = set(named_by_choices(chat_tokenizer, sampling).values())
    if sampling.skip_special_tokens is None:
        shown.update(chat_tokenizer.added_tokens)
    elif not sampling.skip_special_tokens:
        shown.update(special_tokens(chat_tokenizer.tokenizer))
    return frozenset(shown) - sampling.end_tokens(chat_tokenizer.end_tokens)


def named_by_choices(chat_tokenizer: ChatTokenizer, sampling: Sampling) -> dict[str, int]:
    """The special tokens that serve as labels, with their ids."""
    if sampling.choice is None:
        return {}
    all_choices = "\0".join(sampling.choice)
    end_tokens = sampling.end_tokens(chat_tokenizer.end_tokens)
    return {
        content: token
        for token, content in special_tokens(chat_tokenizer.tokenizer).items()
        if token not in end_tokens and content in all_choices
    }


def drops_first_space(tokenizer: PreTrainedTokenizerBase, context: list[int]) -> bool:
    """Whether a space at the start of what follows `context` is left out of its text, as SentencePiece has it."""
    second_word = tokenizer.encode("a a", add_special_tokens=False)[-1:]
    is_spaced = decode(tokenizer, second_word * 2, skip_special=True) == "a a"
    return is_spaced and not decode(tokenizer, context, skip_special=True)


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int], skip_special: bool) -> str:
    if not tokens:  # as every chat's answer starts
        return ""
    return str(tokenizer.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))
