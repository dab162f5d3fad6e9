"""Runs in the sandbox. A schema of a few lines can unfold to gigabytes, and llguidance's own limits come too late."""

from llguidance import LLMatcher


def faults(rules: list[str]) -> list[str]:
    """What the compiler says of each expression: nothing, if it is sound."""
    return [LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {rule}")) for rule in rules]
