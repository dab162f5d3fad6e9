"""Which syntax of thoughts a model has, and where a prompt leaves the thought."""

import re

from lorakit.base.dataset_fields import text_of
from lorakit.text.messages import Message
from lorakit.text.templates import ChatTemplate
from lorakit.text.thoughts.syntax import SYNTAXES, THINK_TAGS, Phase, ThoughtStart, ThoughtSyntax, phase_after_thought

_LAYOUT = re.compile(r"\s|\\n")  # white space, as a prompt or a template's source has it

_TAG = re.compile(r"<.*?>|\[.*?\]")


def find_syntax(template: ChatTemplate) -> ThoughtSyntax | None:
    known = template.chat_tokenizer.thought_syntaxes
    if template.source not in known:
        known[template.source] = _named_by(template.source) or _among_tokens(template)
    return known[template.source]


def find_start(template: ChatTemplate, last: Message, prompt: str) -> ThoughtStart:
    """`last` is the last of the messages of which `prompt` was made.

    An adapter can learn to write <think> with no sign of it in any file, so that is the default.
    """
    shown = find_syntax(template)
    syntax = shown or THINK_TAGS
    is_expected = shown is not None
    if template.ending == "continued thought":
        return ThoughtStart(syntax, Phase.INSIDE, is_resumed=True)
    prefill = text_of(last).strip() if template.ending == "continued" else ""

    _, opening, thought = prompt.rpartition(syntax.opening)
    if opening and syntax.closing not in thought:
        words = thought.strip()
        is_prefilled = words == prefill.removeprefix(opening).strip()
        if is_prefilled or (not prefill and _is_in_source(opening + thought, template.source)):
            return ThoughtStart(syntax, Phase.INSIDE, is_resumed=bool(words))

    if prompt.endswith(syntax.closing):
        return ThoughtStart(syntax, phase_after_thought(syntax), is_expected)
    if prefill or prompt.rstrip().endswith(syntax.closing):
        return ThoughtStart(syntax, Phase.ANSWER, is_expected)
    if syntax.answer_opening and prompt.endswith(syntax.answer_opening):
        return ThoughtStart(syntax, Phase.ANSWER, is_expected)
    return ThoughtStart(syntax, Phase.BEFORE, is_expected)


def _named_by(source: str) -> ThoughtSyntax | None:
    """By the source, since many templates write no thought, and only cut one out of the history."""
    for syntax in SYNTAXES:
        if any(marker in source for marker in syntax.markers):
            return syntax
    return None


def _among_tokens(template: ChatTemplate) -> ThoughtSyntax | None:
    added = template.chat_tokenizer.tokenizer.get_added_vocab()
    for syntax in SYNTAXES:
        tags = _TAG.findall(syntax.opening + syntax.closing)  # a marker may be made of several
        if syntax.closing in added or all(tag in added for tag in tags):
            return syntax
    return None


def _is_in_source(ending: str, source: str) -> bool:
    """Tells a template that starts a thought in words of its own from a message that speaks of one."""
    return len(ending) <= len(source) and _LAYOUT.sub("", ending) in _LAYOUT.sub("", source)
