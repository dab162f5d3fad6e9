"""Asks llguidance whether it can compile something, and shortens what it says."""

import json
import re
from typing import Any

# The place in our own rules that comes before its words, and the dump of its state that comes after them.
_AROUND_REASON = re.compile(r"^(at \d+\(\d+\): )+(failed to compile JSON schema: )?|\n(<| *\d+ \|).*", re.DOTALL)


def reason(error: str) -> str:
    """llguidance's errors are plain text, and most of each is of no use to whoever wrote the schema."""
    if error.startswith("NoExtension"):
        return "no text fits"
    words = _AROUND_REASON.sub("", error).split()
    return " ".join(words).rstrip(".")[:300]


def grammar_fault(rules: str) -> str:
    """Why the rules cannot be compiled, or "" if they can."""
    from llguidance import LLMatcher

    return reason(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(rules)))


def schema_fault(schema: dict[str, Any]) -> str:
    """The same for a schema. Asked without Lark, whose parser takes a millisecond to set up each time."""
    from llguidance import LLMatcher

    return reason(LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema))))


def says_nothing_fits(fault: str) -> bool:
    return "Unsatisfiable" in fault
