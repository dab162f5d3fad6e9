"""Which tokens an answer may go on with. llguidance is imported on first use."""

from __future__ import annotations

import json
import re
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lorakit.base.errors import GenerationError, RequestError, first_line
from lorakit.text.decoding import special_tokens
from lorakit.text.grammars.compiler_checks import reason
from lorakit.text.grammars.lark import LENIENT_PRELUDE, TIGHT_PRELUDE, UNTRACKED_OBJECT, Layers
from lorakit.text.grammars.vocabulary import Vocabulary
from lorakit.text.sandbox import Sandbox

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from transformers import PreTrainedTokenizerBase

# These follow the tokenizer's own tokens, in this order, so no model can write them.
_EXCUSE = "<|what the model chose is excused|>"
_END = "<|the end token of the request|>"
_SPECIAL_TOKEN = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
_ASCII_TAG = re.compile(r"<(?!0x)[!-~]*>")
# With keys in any order, every key of every branch of an anyOf is open at once. llguidance's defaults are for one each.
_MOST_ITEMS_IN_ROW = 20_000
_MOST_ITEMS_IN_STEP = 500_000
_MOST_LEXER_WORK_IN_STEP = 2_000_000


class Grammar:
    """One answer's place in its grammar. Guesses and preemption leave no trace in it.

    At first the model chooses freely, and lenient rules only check its tokens, so a valid answer stays as it is.
    From the first token that they refuse, tight rules mask its choices. Under the lenient ones, a model that did not
    mean to write JSON would escape into white space and keys of its own.

    There is a matcher for each layer of the rules, and a token must be allowed by all. Nearly always there is one.
    """

    def __init__(
        self,
        matchers: list[LLMatcher],
        tight: list[LLMatcher],
        vocabulary: Vocabulary,
        end_tokens: frozenset[int],
        has_untracked_objects: bool,
    ) -> None:
        self.is_steering = False
        self.vocabulary = vocabulary
        self._matchers = matchers
        self._tight = tight  # at the start of the answer, and shared among copies
        self._tokenizer = vocabulary.tokenizer
        self._excuse = vocabulary.size
        self._end_tokens = end_tokens
        self._has_untracked_objects = has_untracked_objects
        self._answer: list[int] = []

    def copy(self) -> Grammar:
        """For another answer. This one must not have begun."""
        matchers = [matcher.deep_copy() for matcher in self._matchers]
        return Grammar(matchers, self._tight, self.vocabulary, self._end_tokens, self._has_untracked_objects)

    def advance(self, token: int) -> None:
        self._answer.append(token)
        for matcher in self._matchers:
            matcher.consume_token(token)  # an error sticks, and `allowed` reports it

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """How many of these may follow the answer so far, one after the other. Only the last may be an end token."""
        if self._has_untracked_objects:
            if _untracked_fault(self._matchers[0]):
                return 0
            tokens = tokens[:1]  # the next could follow an object that has yet to be checked
        return self._count_valid(tokens)

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Whether an answer may start with all of these. It must not have begun."""
        return not tokens or self._count_valid(tokens) == len(tokens)

    def is_end(self, token: int) -> bool:
        return token in self._end_tokens

    def start_steering(self) -> None:
        """The tight rules take over, or if they cannot follow the answer so far, the lenient ones do the masking."""
        self.is_steering = True
        tight = [matcher.deep_copy() for matcher in self._tight]
        # Tight rules could take leading white space for text, after which no call may come in Llama's syntax.
        answer = list(dropwhile(lambda token: self._tokenizer.decode_bytes([token]).isspace(), self._answer))
        if tight and all(self._follow(matcher, token) for matcher in tight for token in answer):
            self._matchers = tight

    def allowed(self, drafts: tuple[int, ...], width: int) -> NDArray[np.bool_]:
        """For each of `width` tokens, whether it may follow the answer so far and then `drafts`."""
        verdicts = _verdicts(self._matchers[0], drafts)
        for matcher in self._matchers[1:]:
            verdicts = verdicts & _verdicts(matcher, drafts)
        may_end = verdicts[-1]
        known = min(width, self._excuse)
        allowed = np.zeros(width, np.bool_)
        allowed[:known] = verdicts[:known]
        allowed[[token for token in self._end_tokens if token < width]] = may_end
        return allowed

    def _count_valid(self, tokens: Sequence[int]) -> int:
        known = []
        for token in tokens:
            if token in self._end_tokens:
                known.append(self._tokenizer.eos_token)
            elif token < self._excuse:
                known.append(token)
            else:
                break
        return min(matcher.validate_tokens(known) for matcher in self._matchers)

    def _follow(self, tight: LLMatcher, token: int) -> bool:
        """Take tight rules past a token that lenient ones allowed: excuse its keys, and drop spare white space."""
        spelling = self._tokenizer.decode_bytes([token])
        if b'"' not in spelling and tight.try_consume_tokens([token]):
            return True
        for byte in spelling:
            character = bytes([byte])
            if character == b'"':
                tight.try_consume_tokens([self._excuse])  # which fits only where a key starts
            if self._take(tight, character):
                continue
            if not character.isspace():
                return False
            # Something must stand for it, or a number before it could go on.
            if not self._take(tight, b" ") and tight.is_accepting():
                tight.try_consume_tokens([self._excuse])
        return True

    def _take(self, matcher: LLMatcher, character: bytes) -> bool:
        tokens = self._tokenizer.tokenize_bytes(character)
        return self._tokenizer.decode_bytes(tokens) == character and matcher.try_consume_tokens(tokens) == len(tokens)


def _verdicts(matcher: LLMatcher, drafts: tuple[int, ...]) -> NDArray[np.uint8]:
    if drafts:  # on a copy, since an error cannot be rolled back
        matcher = matcher.deep_copy()
        matcher.consume_tokens(list(drafts))
    verdicts = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
    if matcher.is_error():
        raise GenerationError(f"The answer cannot go on within its schema: {reason(matcher.get_error())}.")
    if fault := _untracked_fault(matcher):
        raise GenerationError(
            f"The answer cannot go on within its schema: {fault}, in an object with minProperties or with too many "
            "required keys to keep track of. Give its keys, in their order, in the prompt, or split the object."
        )
    return verdicts


def _untracked_fault(matcher: LLMatcher) -> str:
    """Checks the untracked objects that have closed. A repeat may have been counted in place of a required key."""
    for _, text in matcher.get_captures():
        try:
            members = json.loads(text.replace(_EXCUSE.encode(), b""), object_pairs_hook=list, parse_int=str)
        except RecursionError:
            return "it nests too deep"
        for key, count in Counter(key for key, _ in members).items():
            if count > 1:
                return f"it repeats the key {key[:200]!r}"
    return ""


class GrammarCompiler:
    """Compiles rules for one tokenizer, whose vocabulary it indexes.

    Its end token lies past the vocabulary, and stands for any request's own. So one compiler, which is
    slow to build, serves every adapter that shares the tokenizer.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, markup: frozenset[str]) -> None:
        """The special tokens in `markup` are taken for the text that they spell."""
        from llguidance import LLTokenizer

        if not tokenizer.is_fast:
            raise RequestError("json_schema and tools need a tokenizer that has a tokenizer.json, and this has none.")
        # Edited as JSON, since copying a tokenizer would hold the GIL for as long again as all the rest.
        stored = json.loads(tokenizer.backend_tokenizer.to_str())
        self._excuse = len(tokenizer)
        end_token = self._excuse + 1
        stored["added_tokens"].append({"id": self._excuse, "content": _EXCUSE, **_SPECIAL_TOKEN})
        stored["added_tokens"].append({"id": end_token, "content": _END, **_SPECIAL_TOKEN})
        _make_tags_plain_text(stored, markup)
        stored["padding"] = stored["truncation"] = None
        if "merges" in stored["model"]:  # a mask needs only each token's bytes, and merges are most of the file
            stored["model"]["merges"] = []
        try:
            self._tokenizer = LLTokenizer(json.dumps(stored), eos_token=end_token)
        except ValueError as error:
            raise RequestError(f"This tokenizer cannot follow a schema or call tools: {first_line(error)}.") from None
        # No text in a grammar matches these. It must name them by id.
        self.control_tokens = {
            added.content: token
            for token, added in tokenizer.added_tokens_decoder.items()
            if self._tokenizer.is_special_token(token)
        }

    def compile(self, setting: str, layers: Layers, end_tokens: frozenset[int]) -> Grammar:
        """Each layer is a whole grammar in llguidance's Lark syntax. Releases the GIL, so steps go on meanwhile."""
        lenient = [self._matcher(setting, LENIENT_PRELUDE + rules) for rules in layers.lenient]
        tight_prelude = f"{TIGHT_PRELUDE}excuse: <[{self._excuse}]>\n"
        tight = [self._matcher(setting, tight_prelude + rules) for rules in layers.tight]
        vocabulary = Vocabulary(self._tokenizer, self.control_tokens, self._excuse)
        return Grammar(lenient, tight, vocabulary, end_tokens, UNTRACKED_OBJECT in layers.lenient[0])

    def _matcher(self, setting: str, rules: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            max_items_in_row=_MOST_ITEMS_IN_ROW,
            step_max_items=_MOST_ITEMS_IN_STEP,
            step_lexer_fuel=_MOST_LEXER_WORK_IN_STEP,
            verbose_errors=False,
        )
        grammar = LLMatcher.grammar_from_lark(rules)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"{setting} cannot be enforced: {reason(matcher.get_error())}.")
        if warnings := matcher.get_grammar_warnings():
            raise RequestError(f"{setting} cannot be enforced in full: {warnings[0][:300]}.")
        return matcher


def _make_tags_plain_text(stored: dict[str, Any], markup: frozenset[str]) -> None:
    """llguidance takes any added token such as <think> or <NAME> for a special one, and bars it from every string.

    So those that are not special move to the ordinary vocabulary. The others are listed there too, to keep their ids.
    """
    vocabulary = stored["model"].get("vocab")
    if not isinstance(vocabulary, dict):
        return
    kept = []
    for added in stored["added_tokens"]:
        vocabulary[added["content"]] = added["id"]
        is_plain_tag = not added["special"] and _ASCII_TAG.fullmatch(added["content"])
        if not is_plain_tag and added["content"] not in markup:
            kept.append(added)
    stored["added_tokens"] = kept


_ByMarkup = dict[frozenset[str], GrammarCompiler]


class GrammarCompilers:
    """An engine's compilers, and the sandbox for its schemas. A compiler lasts as long as its tokenizer."""

    def __init__(self) -> None:
        self.sandbox = Sandbox()
        self._known: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, _ByMarkup] = weakref.WeakKeyDictionary()
        self._building = threading.Lock()

    def of(self, tokenizer: PreTrainedTokenizerBase, markup_tokens: tuple[str, ...] = ()) -> GrammarCompiler:
        """Rules for calls see their markup as text, as its parser does. Only special tokens need telling."""
        markup = frozenset(markup_tokens)
        if markup:
            markup &= set(special_tokens(tokenizer).values())
        with self._building:
            known = self._known.setdefault(tokenizer, {})
            if markup not in known:
                known[markup] = GrammarCompiler(tokenizer, markup)
            return known[markup]
