"""Small pieces of llguidance's Lark syntax, which the rules for JSON and for calls share.

Names in capitals are terminals, which the lexer matches whole. It takes the longest match and never goes back.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

ANY_TEXT = "/(?s:.*)/"
# Not with CLOSE_OBJECT or CLOSE_ARRAY, whose white space could be taken for more of that after the opening.
EMPTY_OBJECT = 'OPEN_OBJECT "}"'
EMPTY_ARRAY = 'OPEN_ARRAY "]"'
# Names the capture of an object that is valid only if it repeats no key, which its rules cannot tell.
UNTRACKED_OBJECT = "untracked_object"


class Layers(NamedTuple):
    """The rules of each grammar that runs side by side (see objects.py). Usually there is one of each kind."""

    lenient: list[str]  # for the model's own choices
    tight: list[str]  # for a model that must be steered


# - Forcing would spell fixed text as the tokenizer does, which for "</s>" is a token that no text matches.
# - With ignore_once, a %json leaf shares the lexer of the rules around it, so that the two can be alternatives.
_SHARED = r"""
%llguidance {"no_forcing": true, "ignore_once": true}
OPEN_OBJECT: "{" SPACE?
CLOSE_OBJECT: SPACE? "}"
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
"""
# Every grammar starts with one of these. SPACE comes inside JSON, MARGIN around a call, and `lead` and `trail` around
# an answer in JSON. All are bounded, or a model that would rather not go on pads its answer until max_tokens.
# `excuse` is a token that no model can write. It takes tight rules past what a model wrote before it was steered.
LENIENT_PRELUDE = rf"""{_SHARED}
SPACE: /[ \t]{{1,8}}/ | /[ \t]{{0,2}}(\r?\n){{1,3}}(\t{{0,16}} {{0,8}}| {{0,64}})/
MARGIN: /[ \t\r\n]{{1,12}}/
SPARE_ZEROS: /0{{0,8}}/
ZERO_FRACTION: /(\.0{{1,8}})?/
lead: MARGIN?
trail: MARGIN?
"""
TIGHT_PRELUDE = rf"""{_SHARED}
SPACE: / |\r?\n[ \t]{{0,40}}/
MARGIN: /[ \n]/
SPARE_ZEROS: ""
ZERO_FRACTION: ""
lead:
trail: excuse?
"""


def literal(text: str) -> str:
    """Matches exactly this text."""
    return json.dumps(text)


def quoted(text: str) -> str:
    """Matches this text as a string of JSON."""
    return literal(json.dumps(text))


def any_of(texts: Iterable[str]) -> str:
    """Matches exactly one of these texts."""
    return "(" + " | ".join(map(literal, texts)) + ")"


def any_token(control_tokens: Mapping[str, int]) -> str | None:
    tokens = ",".join(map(str, control_tokens.values()))
    return f"<[{tokens}]>" if tokens else None
