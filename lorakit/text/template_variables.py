"""Checks the names in `chat_template_kwargs`."""

import difflib
import inspect
import re
from collections.abc import Collection

from jinja2.defaults import DEFAULT_NAMESPACE
from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import LorakitError, RequestError
from lorakit.base.settings import WELL_KNOWN_VARIABLES

# transformers would take its own arguments for itself. Only `documents` reaches the template.
_ARGUMENTS = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
_FUNCTIONS = {*DEFAULT_NAMESPACE, "raise_exception", "strftime_now"}
_RESERVED = {"messages", "conversations", *_ARGUMENTS, *_FUNCTIONS, *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}
_SETTINGS = ("tools", "add_generation_prompt", "continue_final_message")

_TYPO_LIKENESS = 0.9
_MOST_COMPARED = 16


def refuse_reserved(names: Collection[str], tokenizer: PreTrainedTokenizerBase, error: type[LorakitError]) -> None:
    """A variable must not take the place of the messages, or of a token that the template writes."""
    for name in names:
        if name in _RESERVED or name in tokenizer.special_tokens_map:
            cure = "It is a setting of its own." if name in _SETTINGS else "That name is reserved."
            raise error(f"chat_template_kwargs cannot set {name!r}. {cure}", field="chat_template_kwargs")


def refuse_misspelled(names: Collection[str], source: str) -> None:
    """A variable that the template does not read is harmless, as one default serves every adapter's template.

    A slip in a name that it does read would give the wrong prompt without a word.
    """
    compared = list(names)[:_MOST_COMPARED]
    unread = [name for name in compared if name not in source and name not in WELL_KNOWN_VARIABLES]
    if not unread:
        return
    # Words without an underscore may be the template's prose.
    read = {word for word in re.findall(r"\w+", source) if "_" in word and word not in names}
    for name in unread:
        for meant in difflib.get_close_matches(name.lower(), read, n=1, cutoff=_TYPO_LIKENESS):
            message = f"The chat template has no variable {name!r}. Did you mean {meant!r}?"
            raise RequestError(message, field="chat_template_kwargs")
