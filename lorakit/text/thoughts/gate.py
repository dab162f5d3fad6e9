"""Keeps a grammar from binding until the thought is over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakit.text.grammars.grammar import Grammar
from lorakit.text.thoughts.syntax import SPACE, WIDEST_GAP, Phase, Place, ThoughtStart, read

# A token may hold part of a character, so the gate reads bytes. This gives each a character of its
# own, and leaves the markers as they are.
_BYTES_AS_TEXT = "latin-1"


class _State(NamedTuple):
    place: Place
    held_tokens: tuple[int, ...] = ()  # which the grammar gets first, if the answer starts here


class ThoughtGate:
    """Stands in for a `Grammar`, which sees only the tokens of the answer proper.

    A thought is free text, and costs the grammar nothing. Only two things are refused before the
    answer: to end where the grammar wants an answer, and to go on from half a marker with what the
    grammar rules out. Steering then takes the shortest way to the answer: it finishes the marker,
    and closes the thought.

    `spell_special` gives a special token's text as the answer's `TextStream` reads it. `lead` is
    what the grammar takes to be left out at the start of a text. After a thought nothing is, so the
    gate gives it that itself.
    """

    def __init__(self, grammar: Grammar, start: ThoughtStart, spell_special: Callable[[int], str], lead: bytes) -> None:
        self._grammar = grammar
        self._start = start
        self._syntax = start.syntax
        self._spell_special = spell_special
        self._lead = tuple(grammar.vocabulary.tokens_of(lead))
        self._state = _State(Place(start.phase), () if start.phase is Phase.BEFORE else self._lead)

    @property
    def is_steering(self) -> bool:
        return self._grammar.is_steering

    def advance(self, token: int) -> None:
        self._state, passed = self._after([token])
        for each in passed:
            self._grammar.advance(each)

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """The count stops at the answer's first token. Any after that come up again in the next step."""
        state = self._state
        if state.place.phase is Phase.ANSWER:
            return self._grammar.count_allowed(tokens)
        for count, token in enumerate(tokens):
            if self._grammar.is_end(token):
                return count + self._grammar.accepts([*state.held_tokens, token])
            next_state, passed = self._step(state, token)
            if next_state.place.phase is Phase.ANSWER:
                return count + self._grammar.accepts(passed)
            if not self._leads_on(next_state.place, token) and not self._grammar.accepts([*state.held_tokens, token]):
                return count
            state = next_state
        return len(tokens)

    def start_steering(self) -> None:
        place, held_tokens = self._state
        lacks_header = bool(self._syntax.answer_opening)
        if place.phase is Phase.BEFORE and not lacks_header and self._grammar.accepts(held_tokens):
            self._state = _State(Place(Phase.ANSWER))
            for token in held_tokens:
                self._grammar.advance(token)
        self._grammar.start_steering()

    def allowed(self, drafts: tuple[int, ...], width: int) -> NDArray[np.bool_]:
        state, passed = self._after(drafts)
        if state.place.phase is Phase.ANSWER:
            return self._grammar.allowed(tuple(passed), width)
        if not self.is_steering:
            return self._roughly_allowed(state, width)
        forced = self._way_to_answer(state.place)
        if not forced:
            return self._grammar.allowed(state.held_tokens, width)
        allowed = np.zeros(width, np.bool_)
        allowed[self._grammar.vocabulary.first_token(forced, width)] = True
        return allowed

    def _roughly_allowed(self, state: _State, width: int) -> NDArray[np.bool_]:
        """For a draft model, and for processed log-probabilities. `count_allowed` still checks the choice."""
        is_at_start = state.place.phase is Phase.BEFORE and not state.held_tokens
        if not is_at_start or self._syntax.answer_opening:
            return np.ones(width, np.bool_)
        allowed = self._grammar.allowed((), width)
        allowed[self._grammar.vocabulary.first_token(self._syntax.opening, width)] = True
        return allowed

    def _after(self, tokens: Sequence[int]) -> tuple[_State, list[int]]:
        """The state after these tokens, and those that the grammar is to get for them."""
        state = self._state
        passed: list[int] = []
        for token in tokens:
            state, more = self._step(state, token)
            passed += more
        return state, passed

    def _step(self, state: _State, token: int) -> tuple[_State, list[int]]:
        place = state.place
        if place.phase is Phase.ANSWER or (self.is_steering and not self._way_to_answer(place)):
            return _State(Place(Phase.ANSWER)), [*state.held_tokens, token]
        spelling = self._spelling(token)
        if not spelling:
            return state, []
        place, stretches = read(self._syntax, place, spelling)
        tokens = (*state.held_tokens, token)
        if place.phase is Phase.ANSWER:
            follows_gap = stretches[-2].phase is Phase.GAP
            lead = self._lead if follows_gap else ()
            return _State(place), [*lead, *self._tokens_of_ending(tokens, stretches[-1].text)]
        if place.phase is Phase.BEFORE:
            return _State(place, tuple(self._tokens_of_ending(tokens, place.held))), []
        return _State(place, self._lead), []

    def _tokens_of_ending(self, tokens: Sequence[int], ending: str) -> list[int]:
        """The last of `tokens`, which spell `ending`. One that starts in a marker is cut, as `>{` is."""
        whole: list[int] = []
        for token in reversed(tokens):
            spelling = self._spelling(token)
            if not ending.endswith(spelling):
                break
            whole.insert(0, token)
            ending = ending.removesuffix(spelling)
        return self._grammar.vocabulary.tokens_of(ending.encode(_BYTES_AS_TEXT)) + whole

    def _spelling(self, token: int) -> str:
        spelling = self._grammar.vocabulary.bytes_of(token)
        if spelling is None:
            spelling = self._spell_special(token).encode()
        return spelling.decode(_BYTES_AS_TEXT)

    def _leads_on(self, place: Place, token: int) -> bool:
        """Whether `token`, which led to `place`, may stand whatever the grammar makes of it."""
        if place.phase is Phase.INSIDE:
            return True
        if not self._spelling(token):
            return False
        # White space is no reason to make a model think that has shown no sign of it.
        return self._start.is_expected or place.phase is Phase.GAP or bool(place.held.strip(SPACE))

    def _way_to_answer(self, place: Place) -> str:
        """What must be written before the grammar can take over."""
        if place.phase is Phase.INSIDE:
            return self._syntax.closing.removeprefix(place.held)
        if place.phase is Phase.BEFORE:
            return self._rest_of_opening(place.held)
        # White space that the grammar chose would be lost in the gap, unless that is full.
        starts = map(self._grammar.vocabulary.tokens_of, (b" ", b"\n"))
        if any(self._grammar.accepts([*self._lead, *start]) for start in starts):
            return WIDEST_GAP.removeprefix(place.held.lstrip(" "))
        return ""

    def _rest_of_opening(self, held: str) -> str:
        start = held.lstrip(SPACE)
        header = self._syntax.answer_opening
        if header and header.startswith(start):
            return header.removeprefix(start)
        return self._syntax.opening.removeprefix(start) if held else ""
