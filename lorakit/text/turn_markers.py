"""Finds a template's turn markers: the added tokens, such as <|im_start|>, around its messages.

Whether a token is flagged special does not tell. Some markers are not, and most special tokens mark
no turn.
"""

import re
from collections import Counter

from tokenizers import AddedToken

from lorakit.text import probes
from lorakit.text.content_forms import fit_contents
from lorakit.text.messages import Message
from lorakit.text.templates import ChatTemplate, Tools

# Templates write these beside the markers, but they belong to the answer, and come back in the history as its content.
_THOUGHT_TOKEN = re.compile("think|thought|reason", re.IGNORECASE)
_INSIDE_A_SENTENCE = r"\w,? \w+,? "


def find_turn_markers(template: ChatTemplate) -> dict[int, str]:
    """Each marker's text, by its id."""
    known = template.chat_tokenizer.turn_markers
    if template.source not in known:
        known[template.source] = _MarkerSearch(template).run()
    return known[template.source]


class _MarkerSearch:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._tokenizer = template.chat_tokenizer.tokenizer
        added: dict[int, AddedToken] = self._tokenizer.added_tokens_decoder
        self._candidates = {token: entry for token, entry in added.items() if _can_mark_a_turn(entry)}

    def run(self) -> dict[int, str]:
        markers = self._written_without_tools() | self._added_by_a_turn()
        if not markers:
            markers = self._named_by_a_strict_template()
        return {token: self._candidates[token].content for token in markers}

    def _written_without_tools(self) -> set[int]:
        markers: set[int] = set()
        for role in ("system", "user", "assistant"):
            markers.update(self._count_written(probes.conversation_with(role), None))
        return markers

    def _added_by_a_turn(self) -> set[int]:
        """With tools a template also writes tokens that mark no turn, such as <tool_call>. Those cancel out."""
        system = probes.message("system")
        user = probes.message("user")
        assistant = probes.message("assistant")
        result = probes.message("tool")
        before_and_after = [
            ([user], [system, user]),
            ([user], [user, assistant, user]),
            ([user, probes.call()], [user, probes.call(), result]),
            # For a template that cannot write that call.
            ([user, assistant], [user, assistant, result]),
        ]
        markers: set[int] = set()
        for before, after in before_and_after:
            counts = self._count_written(after, probes.TOOLS)
            markers.update(counts - self._count_written(before, probes.TOOLS))
        return markers

    def _named_by_a_strict_template(self) -> set[int]:
        """A template that refuses made-up messages shows nothing, so any token that it could write counts."""
        if self._render([probes.message("user")], None) is not None:
            return set()
        named = {self._tokenizer.bos_token_id, self._tokenizer.eos_token_id}
        for token, entry in self._candidates.items():
            if entry.content in self._template.source:
                named.add(token)
        return named & self._candidates.keys()

    def _count_written(self, messages: list[Message], tools: Tools) -> Counter[int]:
        text = self._render(messages, tools) or ""
        counts: Counter[int] = Counter()
        for token, entry in self._candidates.items():
            if uses := _count_uses(entry, text):
                counts[token] = uses
        return counts

    def _render(self, messages: list[Message], tools: Tools) -> str | None:
        return self._template.try_apply(fit_contents(self._template, messages, bool(tools)), tools)


def _can_mark_a_turn(token: AddedToken) -> bool:
    """Tokenizers also add words and runs of white space, which ordinary text is full of."""
    text = token.content.strip()
    if not text or _THOUGHT_TOKEN.search(text):
        return False
    return bool(token.special) or (len(text) > 1 and not text.isalnum())


def _count_uses(token: AddedToken, text: str) -> int:
    """A built-in instruction such as "Answer with <URGENT> if ..." only speaks of a token."""
    count = text.count(token.content)
    if count and not token.special:
        count -= len(re.findall(_INSIDE_A_SENTENCE + re.escape(token.content), text))
    return count
