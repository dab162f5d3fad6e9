"""How each family of models marks a thought, and the one reading of those marks.

An answer's text and its grammar both go by `read`, so they agree on where the thought ends.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

SPACE = " \t\r\n"
# Templates put up to this between a thought and its answer. It is bounded, so that an answer can
# still start with white space of its own.
WIDEST_GAP = "\n\n"
_GAP = re.compile(r" ?\n{0,2}")
_MOST_LEADING_SPACE = 12


@dataclass(frozen=True)
class ThoughtSyntax:
    """The markers are ASCII. Each may be one token or several, special or not."""

    opening: str
    closing: str

    # With channels, a thought is a message of its own. Another thought may follow it, or a call, or
    # the answer under this header.
    has_channels: bool = False
    answer_opening: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, self.answer_opening)))

    def is_in_a_marker(self, text: str) -> bool:
        return bool(text) and any(text in marker for marker in self.markers)


THINK_TAGS = ThoughtSyntax("<think>", "</think>")
SYNTAXES = (
    THINK_TAGS,  # Qwen, DeepSeek, SmolLM3, GLM, Nemotron, OLMo, LFM and most others
    ThoughtSyntax("[THINK]", "[/THINK]"),  # Mistral
    ThoughtSyntax("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        has_channels=True,
        answer_opening="<|channel|>final<|message|>",
    ),
    ThoughtSyntax(  # Muse
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        has_channels=True,
        answer_opening="to=user<|message|>",
    ),
    ThoughtSyntax(  # Inkling
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        has_channels=True,
        answer_opening="<|content_text|>",
    ),
)


class Phase(Enum):
    BEFORE = auto()  # a thought may yet open
    INSIDE = auto()
    GAP = auto()  # just after its closing
    ANSWER = auto()


class Place(NamedTuple):
    phase: Phase
    held: str = ""  # which may yet turn out to be a marker, or is the gap so far


class Stretch(NamedTuple):
    """Text that lies within one phase."""

    phase: Phase
    text: str


@dataclass(frozen=True)
class ThoughtStart:
    """Where a prompt leaves its answer."""

    syntax: ThoughtSyntax
    phase: Phase
    is_expected: bool = True  # whether the template or the tokenizer shows that the model thinks
    is_resumed: bool = False  # whether the prompt holds the first words of the thought


def read(syntax: ThoughtSyntax, place: Place, text: str) -> tuple[Place, list[Stretch]]:
    """The place after `text`, and a stretch for each phase on the way, without the markers."""
    phase = place.phase
    rest = place.held + text
    stretches = []
    while True:
        certain, rest, next_phase = _READERS[phase](syntax, rest)
        stretches.append(Stretch(phase, certain))
        if next_phase is phase:
            return Place(phase, rest), stretches
        phase = next_phase


def phase_after_thought(syntax: ThoughtSyntax) -> Phase:
    return Phase.BEFORE if syntax.has_channels else Phase.GAP


class _Reading(NamedTuple):
    certain: str
    rest: str
    next_phase: Phase


def _read_before(syntax: ThoughtSyntax, text: str) -> _Reading:
    start = text.lstrip(SPACE)
    if len(text) - len(start) > _MOST_LEADING_SPACE:
        return _Reading("", text, Phase.ANSWER)
    if start.startswith(syntax.opening):
        return _Reading("", start.removeprefix(syntax.opening), Phase.INSIDE)
    if syntax.answer_opening and start.startswith(syntax.answer_opening):
        return _Reading("", start.removeprefix(syntax.answer_opening), Phase.ANSWER)
    if syntax.opening.startswith(start) or syntax.answer_opening.startswith(start):
        return _Reading("", text, Phase.BEFORE)
    return _Reading("", text, Phase.ANSWER)


def _read_inside(syntax: ThoughtSyntax, text: str) -> _Reading:
    thought, closing, rest = text.partition(syntax.closing)
    if closing:
        return _Reading(thought, rest, phase_after_thought(syntax))
    start = text.find(syntax.closing[0], -len(syntax.closing))
    while start >= 0:
        if syntax.closing.startswith(text[start:]):
            return _Reading(text[:start], text[start:], Phase.INSIDE)
        start = text.find(syntax.closing[0], start + 1)
    return _Reading(text, "", Phase.INSIDE)


def _read_gap(syntax: ThoughtSyntax, text: str) -> _Reading:
    if _GAP.fullmatch(text) and not text.endswith(WIDEST_GAP):
        return _Reading("", text, Phase.GAP)
    return _Reading("", _GAP.sub("", text, count=1), Phase.ANSWER)


def _read_answer(syntax: ThoughtSyntax, text: str) -> _Reading:
    return _Reading(text, "", Phase.ANSWER)


_READERS = {
    Phase.BEFORE: _read_before,
    Phase.INSIDE: _read_inside,
    Phase.GAP: _read_gap,
    Phase.ANSWER: _read_answer,
}
