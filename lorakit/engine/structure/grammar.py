"""Which tokens an answer may go on with. This is all that touches llguidance, which is imported on first use."""

from __future__ import annotations

import threading
import weakref
from copy import copy
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorakit.errors import GenerationError, RequestError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from transformers import PreTrainedTokenizerBase

_END = "<|the end token of the request|>"


class Grammar:
    """One answer's place in its grammar. Only `advance` moves it, so guesses and preemption leave no trace."""

    def __init__(self, matcher: LLMatcher, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # an error sticks, and `allowed` reports it

    def allowed(self, drafts: tuple[int, ...], width: int) -> NDArray[np.bool_]:
        """For each of `width` tokens, whether it may follow the answer so far and then `drafts`."""
        matcher = self._matcher
        if drafts:  # on a copy, since an error cannot be rolled back
            matcher = matcher.deep_copy()
            matcher.consume_tokens(list(drafts))
        verdicts = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        if matcher.is_error():
            raise GenerationError(f"The answer cannot go on within its schema: {_reason(matcher)}. Simplify that.")
        allowed, known = np.zeros(width, np.bool_), min(width, len(verdicts) - 1)
        allowed[:known] = verdicts[:known]
        allowed[[token for token in self._end_tokens if token < width]] = verdicts[-1]
        return allowed


class Lexicon:
    """A tokenizer as llguidance sees it.

    Its end token is one past the vocabulary, and stands for any request's own. So one lexicon, which is
    slow to build, serves every adapter that shares the tokenizer.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        from llguidance import LLTokenizer

        if not tokenizer.is_fast:
            raise RequestError("json_schema and tools need a tokenizer that has a tokenizer.json, and this has none.")
        core = copy(tokenizer.backend_tokenizer)
        core.no_padding()
        core.no_truncation()
        core.add_special_tokens([_END])
        try:
            self._tokenizer = LLTokenizer(core.to_str(), eos_token=core.token_to_id(_END))
        except ValueError as error:
            raise RequestError(f"This tokenizer cannot follow a schema or call tools: {first_line(error)}.") from None
        # No text in a grammar matches these. It must name them by id.
        self.control_tokens = {
            added.content: token
            for token, added in tokenizer.added_tokens_decoder.items()
            if self._tokenizer.is_special_token(token)
        }

    def compile(self, name: str, rules: str, end_tokens: frozenset[int]) -> Grammar:
        """`rules` are in llguidance's Lark syntax. Releases the GIL, so steps go on meanwhile."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(rules), log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"{name} cannot be enforced: {_reason(matcher)}.")
        if warnings := matcher.get_grammar_warnings():
            raise RequestError(f"{name} cannot be enforced in full: {warnings[0][:300]}.")
        return Grammar(matcher, end_tokens)


class Lexicons:
    """Each is built on first use, and lasts as long as its tokenizer."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, Lexicon] = weakref.WeakKeyDictionary()
        self._building = threading.Lock()

    def of(self, tokenizer: PreTrainedTokenizerBase) -> Lexicon:
        with self._building:
            if tokenizer not in self._known:
                self._known[tokenizer] = Lexicon(tokenizer)
            return self._known[tokenizer]


def _reason(matcher: LLMatcher) -> str:
    """llguidance's own words, without the dump of its state and the advice about options that users do not have."""
    said = matcher.get_error().split("\n<")[0]
    if said.startswith("NoExtension"):
        return "no value fits"
    if "coerce_one_of" in said:
        return "the branches of a oneOf may overlap. Use anyOf"
    return " ".join(said.split()).rstrip(".")[:300]
