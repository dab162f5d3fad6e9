"""Tells the adapters' names after /compare from the question."""

import difflib
import re

from lorakit.base.checks import as_path
from lorakit.base.errors import LorakitError, suggestion
from lorakit.base.names import default_name
from lorakit.cli.naming import BASE_NAMES, adapter_named, is_adapter_folder
from lorakit.cli.terminal import note
from lorakit.display.wording import BASE

_WORD = re.compile(r"\s*(\S+)")
_PUNCTUATION = ",:"
_NAME = re.compile(r"[a-z_.~/][\w.~/@=-]*[\w/]")
# Such as sql-v2, org/name or run_3. No word of prose has these.
_MARK_OF_A_NAME = re.compile(r"[\d_./-]")
_SENTENCE_START = re.compile(r"[A-Z][a-z]")
_NEAR_MISS_LIKENESS = 0.8


def split_names(argument: str, known: list[str]) -> tuple[list[str | None], str]:
    """The adapters at the start, and the question after them."""
    adapters = []
    question = argument
    word, rest = _next_word(question)
    while word in (*BASE_NAMES, *known):
        adapters.append(adapter_named(word, known))
        question = rest
        word, rest = _next_word(question)
    if word:
        _say_if_meant_as_adapter(word, rest, [BASE, *known])
    return adapters, question


def _say_if_meant_as_adapter(word: str, rest: str, names: list[str]) -> None:
    """An error where the word can hardly start a question, and a warning where it may."""
    if ("/" in word or word.islower()) and is_adapter_folder(as_path(word)):
        name = default_name(word)
        if name in names and name != BASE:
            raise LorakitError(f"/compare takes names, and {word!r} is a folder. Did you mean {name!r}?")
        raise LorakitError(f"{word!r} is an adapter that is not loaded. Load it first: /load {word}")
    hint = suggestion(word, names)
    if hint and not rest:
        raise LorakitError(f"There is no adapter named {word!r}.{hint}")
    is_near_miss = bool(difflib.get_close_matches(word[:200], names, cutoff=_NEAR_MISS_LIKENESS))
    if is_near_miss or _has_shape_of_name(word, rest, names):
        cure = hint if is_near_miss else " If it is an adapter, /load it first."
        note(f"No adapter named {word[:200]!r} is loaded, so that word is part of the question.{cure}", style="yellow")


def _has_shape_of_name(word: str, rest: str, names: list[str]) -> bool:
    if not _NAME.fullmatch(word):
        return False
    following, _ = _next_word(rest)
    stands_apart = not following or following in names or _SENTENCE_START.match(following)
    return bool(stands_apart or _MARK_OF_A_NAME.search(word))


def _next_word(text: str) -> tuple[str, str]:
    """Without a comma after it. Also gives the rest."""
    match = _WORD.match(text)
    if match is None:
        return "", ""
    return match[1].rstrip(_PUNCTUATION), text[match.end() :].strip()
