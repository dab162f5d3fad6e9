"""Takes the thought off the start of an answer as its text arrives."""

from lorakit.text.pieces import Pieces
from lorakit.text.thoughts.syntax import SPACE, Phase, Place, ThoughtStart, read

_BETWEEN_THOUGHTS = "\n\n"


class ThoughtReader:
    """White space between a thought and its markers is markup, and is left out."""

    def __init__(self, start: ThoughtStart) -> None:
        self.syntax = start.syntax
        self.has_opened = False
        self.has_closed = False
        self._place = Place(start.phase)
        self._is_at_start = not start.is_resumed
        self._held_space: list[str] = []
        self._pieces = Pieces()

    @property
    def is_done(self) -> bool:
        return self._place.phase is Phase.ANSWER

    def push(self, text: str) -> str:
        """Add text, and give back as much of it as is now known to be the answer."""
        self._place, stretches = read(self.syntax, self._place, text)
        for number, stretch in enumerate(stretches, 1):
            if stretch.phase is not Phase.INSIDE:
                continue
            self._think(stretch.text)
            if number < len(stretches):
                self._close()
        return stretches[-1].text if self.is_done else ""

    def flush(self) -> str:
        """No more text will come. Half a marker is no marker, and an open thought stays a thought."""
        phase, held = self._place
        self._place = Place(Phase.ANSWER)
        if phase is Phase.INSIDE:
            self._think(held)
            self._pieces += self._held_space
        return held if phase is Phase.BEFORE else ""

    def take(self) -> str:
        """The thought since this was last asked for."""
        return self._pieces.take()

    def whole(self) -> str:
        return self._pieces.whole()

    def _think(self, text: str) -> None:
        self.has_opened = True
        if self._is_at_start:
            text = text.lstrip(SPACE)
            if not text:
                return
            self._is_at_start = False
            if self._pieces:
                self._pieces.append(_BETWEEN_THOUGHTS)
        words = text.rstrip(SPACE)
        if words:
            self._pieces += [*self._held_space, words]
            self._held_space = []
        self._held_space.append(text[len(words) :])

    def _close(self) -> None:
        self.has_closed = True
        self._is_at_start = True
        self._held_space = []
