"""Small pieces of llguidance's Lark syntax, which the rules for JSON and for calls share.

Names in capitals are terminals, which the lexer matches whole. It takes the longest match and never goes back.
"""

import json
from collections.abc import Mapping

ANY_TEXT = "/(?s:.*)/"

# Every grammar starts with this.
# - Forcing would spell fixed text as the tokenizer does, which for "</s>" is a token that no text matches.
# - With ignore_once, a %json leaf shares the lexer of the rules around it, so that the two can be alternatives.
# - SPACE comes inside JSON, and MARGIN around it. Both are bounded, or a model that would rather not go on
#   pads its answer until max_tokens.
PRELUDE = r"""
%llguidance {"no_forcing": true, "ignore_once": true}
SPACE: /[ \t]{1,8}/ | /[ \t]{0,2}(\r?\n){1,3}(\t{0,16} {0,8}| {0,64})/
MARGIN: /[ \t\r\n]{1,12}/
OPEN_OBJECT: "{" SPACE?
CLOSE_OBJECT: SPACE? "}"
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
"""


def literal(text: str) -> str:
    """Matches exactly this text."""
    return json.dumps(text)


def quoted(text: str) -> str:
    """Matches this text as a string of JSON."""
    return literal(json.dumps(text))


def any_token_but(excluded: str, control_tokens: Mapping[str, int]) -> str | None:
    tokens = [str(token) for text, token in control_tokens.items() if text != excluded]
    return f"<[{','.join(tokens)}]>" if tokens else None
