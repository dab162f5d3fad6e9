"""Which tokens an answer may go on with. llguidance is imported on first use."""

from __future__ import annotations

import json
import re
import threading
import weakref
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorakit.base.errors import GenerationError, RequestError, first_line
from lorakit.text.sandbox import Sandbox

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from transformers import PreTrainedTokenizerBase

_END = {"content": "<|the end token of the request|>", "special": True} | dict.fromkeys(
    ("single_word", "lstrip", "rstrip", "normalized"), False
)
# Forcing would spell fixed text as the tokenizer does, which for "</s>" is a token that no text matches.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class Grammar:
    """One answer's place in its grammar. Only `advance` moves it, so guesses and preemption leave no trace."""

    def __init__(self, matcher: LLMatcher, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._end_tokens)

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
            raise GenerationError(f"The answer cannot go on within its schema: {_reason(matcher.get_error())}.")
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
        # Edited as JSON, since copying a tokenizer would hold the GIL for as long again as all the rest.
        stored, end = json.loads(tokenizer.backend_tokenizer.to_str()), len(tokenizer)
        stored["added_tokens"].append({"id": end, **_END})
        if "merges" in stored["model"]:  # a mask needs only each token's bytes, and they are most of the file
            stored["model"]["merges"] = []
        try:
            self._tokenizer = LLTokenizer(json.dumps(stored | {"padding": None, "truncation": None}), eos_token=end)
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
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(_OPTIONS + rules), log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"{name} cannot be enforced: {_reason(matcher.get_error())}.")
        if warnings := matcher.get_grammar_warnings():
            raise RequestError(f"{name} cannot be enforced in full: {warnings[0][:300]}.")
        return Grammar(matcher, end_tokens)


class Lexicons:
    """Each is built on first use, and lasts as long as its tokenizer."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, Lexicon] = weakref.WeakKeyDictionary()
        self._building = threading.Lock()
        self._sandbox = Sandbox()

    def try_out(self, name: str, rules: list[str]) -> list[str]:
        """Each expression's fault, or "". Only what has been through here is safe to compile in this process."""
        try:
            faults = self._sandbox.run("lorakit.text.grammars.trial:faults", rules)
        except RequestError as error:
            raise RequestError(f"{name} cannot be compiled: {error}. Use fewer allOf and $ref.") from None
        return [_reason(fault) for fault in faults]

    def of(self, tokenizer: PreTrainedTokenizerBase) -> Lexicon:
        with self._building:
            if tokenizer not in self._known:
                self._known[tokenizer] = Lexicon(tokenizer)
            return self._known[tokenizer]


def _reason(error: str) -> str:
    """llguidance's own words, without the dump of its state and the advice about options that users do not have."""
    said = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n(<| *\d+ \|).*", "", error, flags=re.DOTALL)
    if said.startswith("NoExtension"):
        return "no value fits"
    if "coerce_one_of" in said:
        return "the branches of a oneOf may overlap. Use anyOf"
    return " ".join(said.split()).rstrip(".")[:300]
