"""An answer's text, with the markup of its calls kept apart."""

from collections.abc import Callable

from lorakit.text.parsers.call_formats import CallFormat
from lorakit.text.stream import TextStream


class CallTextStream(TextStream):
    """Watches for a call's opening as for a stop string. From there on all is markup, where stop strings do not count.

    With no `openings`, the whole answer is markup.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: tuple[str, ...],
        call_format: CallFormat,
        openings: tuple[str, ...],
        follows_text: bool,
    ) -> None:
        super().__init__(decode, (*stops, *openings), [])
        self._format = call_format
        self._openings = openings
        self._stops_after_text = self._stops if follows_text else stops
        self._markup: list[str] | None = None if openings else []

    def flush(self) -> None:
        if self._markup is None:
            super().flush()

    def calls(self) -> list[tuple[str, str]]:
        return list(self._format.read("".join(self._markup or ())))

    def _add(self, new_text: str) -> None:
        if self._markup is not None:
            self._markup.append(new_text)
            return super()._add("")
        super()._add(new_text)
        if self._stopped and self._held.startswith(self._openings):
            self._markup, self._held, self._stopped = [self._held], "", False
        elif self._pieces[-1]:
            self._stops = self._stops_after_text
        return None
