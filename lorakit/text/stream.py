"""Turns an answer's tokens into text as they come, and watches for stop strings."""

from collections.abc import Callable
from itertools import pairwise

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_SILENT_TOKENS = 4


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may turn out to be a stop string.

    A token's text can depend on the token before it (a leading space), so each is decoded after
    some context, whose own text is then cut off. `context` is the end of the prompt.
    """

    def __init__(self, decode: Callable[[list[int]], str], stops: tuple[str, ...], context: list[int]) -> None:
        self._decode = decode
        self._stops = stops
        self._context = [] if decode(context).endswith(_INCOMPLETE) else context
        self._context_length = len(decode(self._context))
        self._undecoded: list[int] = []
        self._early = 0  # characters of the undecoded tokens that were whole, and have been added
        self._held = ""
        self._pieces: list[str] = []
        self._taken = 0
        self._ends = [0]  # of the text decoded so far, held or not, after each token
        self._stopped = False

    def push(self, token: int) -> bool:
        """Add a token, and say whether a stop string has now appeared."""
        self._undecoded.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        self._add(whole[self._early :])
        if text and whole == text:
            self._context, self._undecoded, self._early = self._undecoded, [], 0
            self._context_length = len(self._decode(self._context))
        elif not text:  # special tokens have none, and a run of them must not be decoded again and again
            del self._undecoded[:-_MOST_SILENT_TOKENS]
        else:
            self._early = max(self._early, len(whole))
        return self._stopped

    def flush(self) -> None:
        """No more tokens will come, so nothing needs holding back."""
        if not self._stopped:
            self._pieces.append(self._held + self._pending_text()[self._early :])

    def take(self) -> str:
        """The text since the last call."""
        start, self._taken = self._taken, len(self._pieces)
        return "".join(self._pieces[start:])

    def whole(self) -> str:
        return "".join(self._pieces)

    def calls(self) -> list[tuple[str, str]]:
        """The name and the arguments of each call of a tool. Plain text has none."""
        return []

    def shares(self, tokens: int) -> list[str]:
        """The whole text, shared out among that many tokens. An end token, and a stop string's, get none."""
        text = self.whole()
        ends = [*self._ends[:-1], *[len(text)] * (tokens + 2 - len(self._ends))]
        return [text[start:stop] for start, stop in pairwise(ends)]

    def _pending_text(self) -> str:
        return self._decode(self._context + self._undecoded)[self._context_length :]

    def _add(self, new_text: str) -> None:
        self._ends.append(self._ends[-1] + len(new_text))
        text = self._held + new_text
        matches = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self._stopped = bool(matches)
        safe = min(matches) if matches else self._start_of_partial_stop(text)
        self._pieces.append(text[:safe])
        self._held = text[safe:]

    def _start_of_partial_stop(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
