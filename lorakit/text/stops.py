"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    """Passes text on, but holds back an ending that may turn out to be a stop string.

    Special tokens are left out of an answer's text, yet a stop string may name one, as "<|im_end|>" and
    "\\n<|im_start|>user" do. So the text is searched twice: as it is returned, and with its special tokens written out.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self._specials: list[tuple[int, str]] = []  # the place of each in the held text, and how it is written
        self._exempt = 0  # a stop string must reach past this many of the held characters
        self.is_armed = True  # if not, a stop string can begin, but counts only if later text completes it
        self.found: str | None = None  # the stop string that has appeared

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        """Add text, and give back what can no longer be part of a stop string."""
        if not self._stops:
            return text
        self._held += text
        if not self.is_armed:
            self._exempt = len(self._held)
        return self._release()

    def push_special(self, written: str) -> str:
        """The same for a special token, which is never given back."""
        if self.is_armed:
            self._specials.append((len(self._held), written))
        return self._release()

    def flush(self) -> str:
        """No more text will come, so nothing needs holding back."""
        held = self._held
        self._held = ""
        self._exempt = 0
        self._specials = []
        return "" if self.stopped else held

    def _release(self) -> str:
        held = self._held
        found = ((held.find(stop, max(self._exempt - len(stop) + 1, 0)), stop) for stop in self._stops)
        matches = [(place, stop) for place, stop in found if place >= 0]
        safe = self._start_of_partial_match()

        open_from = len(held) + 1  # special tokens before this place are of no more use
        for place, ending in self._endings_with_specials():
            whole = [stop for stop in self._stops if ending.startswith(stop) and place + len(stop) > self._exempt]
            if whole:
                matches.append((place, whole[0]))
            elif self._may_become_stop(ending):
                open_from = min(open_from, place)

        if matches:
            start, self.found = min(matches)
            return held[:start]
        safe = min(safe, open_from)
        self._held = held[safe:]
        self._exempt = max(self._exempt - safe, 0)
        if self._specials:
            # Each takes at least one character of a stop string, so a long run of them need not be kept.
            longest = max(map(len, self._stops))
            recent = self._specials[-longest:]
            self._specials = [(place - safe, written) for place, written in recent if place >= open_from]
        return held[:safe]

    def _start_of_partial_match(self) -> int:
        for start in range(len(self._held)):
            if self._may_become_stop(self._held[start:]):
                return start
        return len(self._held)

    def _may_become_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)

    def _endings_with_specials(self) -> list[tuple[int, str]]:
        """Each place where a match could start, and the text from there on with special tokens written out.

        No match starts inside a special token: "end" is not meant to stop at "<|end_header_id|>".
        """
        if not self._specials:
            return []
        endings = []
        ending = ""
        specials = list(self._specials)
        for place in range(len(self._held), -1, -1):
            if place < len(self._held):
                ending = self._held[place] + ending
                endings.append((place, ending))
            while specials and specials[-1][0] == place:
                ending = specials.pop()[1] + ending
                endings.append((place, ending))
        return endings
