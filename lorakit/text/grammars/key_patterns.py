"""Writes a pattern of patternProperties as a terminal."""

import re

from lorakit.text.grammars.lark import ANY_TEXT

# A regular expression's smallest parts: an escape, a class, or one character.
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|.", re.DOTALL)


def key_matching(pattern: str) -> str:
    """A key, without its quotes, in which the pattern is found. Lark's regular expressions match a whole text."""
    return _search(_REGEX_PART.findall(pattern), pattern)


def _search(parts: list[str], pattern: str) -> str:
    from llguidance import regex_to_lark

    alternatives = []
    for branch in _split_alternatives(parts):
        if _is_one_group(branch):
            inside = branch[3:-1] if branch[1] == "?" else branch[1:-1]
            alternatives.append(_search(inside, pattern))
            continue
        before = after = ANY_TEXT
        if branch[:1] == ["^"]:
            branch = branch[1:]
            before = ""
        if branch[-1:] == ["$"]:
            branch = branch[:-1]
            after = ""
        if "^" in branch or "$" in branch:
            raise ValueError(f"the pattern {pattern[:80]!r} has ^ or $ in its middle")
        alternatives.append(f"{before} /(?:{regex_to_lark(''.join(branch), 'dw')})/ {after}")
    return f"({' | '.join(alternatives)})"


def _depths(parts: list[str]) -> list[int]:
    """How many groups are open after each part."""
    depths = []
    depth = 0
    for part in parts:
        depth += (part == "(") - (part == ")")
        depths.append(depth)
    return depths


def _split_alternatives(parts: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for part, depth in zip(parts, _depths(parts), strict=True):
        if part == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _is_one_group(parts: list[str]) -> bool:
    """Whether brackets enclose it all, and set no flags."""
    if parts[:1] != ["("] or _depths(parts).index(0) != len(parts) - 1:
        return False
    return parts[1] != "?" or parts[2] == ":"
