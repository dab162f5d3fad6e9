"""Tells the turn markers that a template wrote from those that came out of the messages.

The chat is rendered a second time, with the first and last characters of markers (often < and >)
swapped for stand-ins wherever the caller wrote them. A marker that is whole in that text is the
template's. Swapping characters, and not whole markers, also catches one that the template puts
together from several parts or fields.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lorakit.base.errors import RequestError

# Rare ideographs. They have no case and are printable, so Jinja's filters and Python's repr leave them as they are.
_STAND_INS = range(0x20000, 0x2A6D7)
# Templates look for these to drop earlier thoughts, and must still find them.
_THOUGHT_TAGS = ("<think>", "</think>")
_LONGEST_TAG = max(map(len, _THOUGHT_TAGS))
# The context does not bound text that a template drops, and no other thread runs during one
# operation on a string. So each gets only this many characters.
_SLICE = 2**16


@dataclass(frozen=True)
class Mask:
    markers: Collection[str]
    stand_ins: dict[str, str]  # by the character that each stands for

    @classmethod
    def choose(cls, markers: Collection[str], text: str) -> "Mask":
        """With stand-ins that `text` does not hold."""
        edges = {marker.strip()[end] for marker in markers for end in (0, -1)}
        used = set() if text.isascii() else set(text)
        unused = (character for character in map(chr, _STAND_INS) if character not in used)
        stand_ins = dict(zip(sorted(edges), unused, strict=False))
        if len(stand_ins) < len(edges):
            raise RequestError("The messages hold every character of CJK Extension B. Leave out a few of them.")
        return cls(markers, stand_ins)

    def apply(self, value: Any) -> Any:
        """A copy of messages or tools in which every string is masked, keys too."""
        if isinstance(value, str):
            return self._mask_text(value)
        if isinstance(value, Mapping):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.apply(item) for item in value]
        return value

    def unescape(self, rendered: str) -> str:
        """Undoes what tojson(ensure_ascii=true) does to stand-ins, so that each takes one position again."""
        for stand_in in self.stand_ins.values():
            rendered = rendered.replace(json.dumps(stand_in).strip('"'), stand_in)
        return rendered

    def remove(self, masked: str) -> str:
        for character, stand_in in self.stand_ins.items():
            masked = masked.replace(stand_in, character)
        return masked

    def _mask_text(self, text: str) -> str:
        # Templates go by words such as "role" and "user", which must survive a marker that starts with a letter.
        if text.isidentifier() and not any(marker in text for marker in self.markers):
            return text
        if not any(character in text for character in self.stand_ins):
            return text
        return "".join(map(self._mask_slice, _slices(text)))

    def _mask_slice(self, text: str) -> str:
        masked = self._swap(text)
        for tag in _THOUGHT_TAGS:
            if tag in text:
                masked = masked.replace(self._swap(tag), tag)
        return masked

    def _swap(self, text: str) -> str:
        for character, stand_in in self.stand_ins.items():
            text = text.replace(character, stand_in)
        return text


def _slices(text: str) -> Iterator[str]:
    """No cut goes through a thought's tag."""
    start = 0
    while start < len(text):
        stop = start + _SLICE
        tag_start = text.rfind("<", stop - _LONGEST_TAG, stop)
        if tag_start != -1:
            stop = tag_start
        yield text[start:stop]
        start = stop


NO_MASK = Mask((), {})
