"""Rules for an answer that is one of some strings, or that matches a regular expression."""

import re
from collections.abc import Collection, Mapping

from lorakit.base.errors import RequestError
from lorakit.text.grammars.compiler_checks import reason
from lorakit.text.grammars.lark import LENIENT_PRELUDE, literal
from lorakit.text.sandbox import Sandbox

# What Python spells differently from llguidance, and what would end a pattern in Lark.
_RESPELLINGS = {
    r"\d": "[0-9]",  # or a steered model could write the digits of any script
    r"\Z": r"\z",
    r"\<": "<",
    r"\>": ">",
    "{": r"\{",
    "{,": "{0,",
    "/": r"\/",
    "\n": r"\n",
    "\\\n": r"\n",
    "\r": r"\r",
    "\\\r": r"\r",
}
# The longer alternatives take the braces of \p{Greek} and of a{2,3} out of the way.
_PIECE = re.compile(r"\\[pPxuU]\{[^{}/\\\s]*\}|\\.?|\{\d+(?:,\d*)?\}|\{,(?=\d*\})|\(\?[a-z]*x|[{/\n\r]", re.DOTALL)
# llguidance quotes the whole pattern, several times, around its few words on what is wrong.
_CAUSES = (re.compile(r"^error: (.+)", re.MULTILINE), re.compile(r"\(in regex\): (.+?) in regex /"))


def choice_rules(choices: Collection[str], label_tokens: Mapping[str, int], drops_space: bool) -> str:
    """A special token among `label_tokens` can be written as itself, as well as spelled out."""
    alternatives = ["ANSWER"]
    if label_tokens:
        longest_first = sorted(label_tokens, key=len, reverse=True)
        any_label = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        for choice in choices:
            pieces = any_label.split(choice)
            if len(pieces) > 1:
                alternatives.append(" ".join(_symbol(piece, label_tokens) for piece in pieces if piece))
    text = " | ".join(map(literal, choices))
    return f"start: {' | '.join(alternatives)}\n{_answer(text, drops_space)}"


def regex_rules(sandbox: Sandbox, pattern: str, drops_space: bool) -> str:
    """Compiled in the sandbox first, since a short pattern can unfold to any size."""
    text = f"/{_PIECE.sub(_respell, pattern)}/"
    rules = f"start: ANSWER\n{_answer(text, drops_space)}"
    try:
        fault = sandbox.run(f"{__name__}:fault_of", rules)
    except RequestError as error:
        raise RequestError("regex cannot be compiled: ", error, ". Use fewer repetitions.", field="regex") from None
    if fault:
        raise RequestError(f"regex cannot be enforced: {fault}.", field="regex")
    return rules


def fault_of(rules: str) -> str:
    """The sandbox's side of `regex_rules`."""
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(LENIENT_PRELUDE + rules))
    for cause in _CAUSES:
        if found := cause.search(error):
            return reason(found[1])
    return reason(error)


def _symbol(piece: str, label_tokens: Mapping[str, int]) -> str:
    return f"<[{label_tokens[piece]}]>" if piece in label_tokens else literal(piece)


def _answer(text: str, drops_space: bool) -> str:
    """SentencePiece starts a text's first word with a space, which decoding takes away again."""
    if drops_space:
        return f'ANSWER: " " TEXT | (TEXT & ~/ (?s:.*)/)\nTEXT: {text}\n'
    return f"ANSWER: {text}\n"


def _respell(match: re.Match[str]) -> str:
    piece = match[0]
    if piece == "\\":
        raise RequestError("regex ends with a backslash that escapes nothing.", field="regex")
    if piece.startswith("(?"):
        raise RequestError("regex cannot be verbose. Leave out the x flag, spaces and comments.", field="regex")
    return _RESPELLINGS.get(piece, piece)
