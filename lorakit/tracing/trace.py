"""A trace: the newest events of an engine, and what can be made of them."""

from __future__ import annotations

import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.base.checks import Checker, as_path
from lorakit.base.errors import first_line
from lorakit.base.events import Event
from lorakit.results import Completion
from lorakit.tracing.explanation import explain
from lorakit.tracing.exports import chrome_trace, row_of
from lorakit.tracing.header import Header, TraceError
from lorakit.tracing.request_history import RequestHistory, gather_histories
from lorakit.tracing.vocabulary import Vocabulary
from lorakit.tracing.wording import counted
from lorakit.tracing.writer import TraceWriter, cannot_write

if TYPE_CHECKING:
    from rich.console import RenderableType

    from lorakit.display.trace import TraceView

MAX_EVENTS = 200_000
# Long prompts could fill the memory with few events, so their ids and keys have a limit of their own.
_MAX_ITEMS = 2_000_000
_ITEM_FIELDS = ("prompt_token_ids", "token_ids", "block_keys", "fingerprints")

_check = Checker(TraceError)


class Trace:
    """Made by `engine.trace()`, or read from a file by `Trace.open`.

    `events` lists the newest events in order, and `dropped` counts the older ones that made way for them.
    """

    def __init__(self, header: Header, vocabulary: Vocabulary, max_events: int, file: Path | None) -> None:
        self.events: list[Event] = []
        self.dropped = 0
        self._header = header
        self._vocabulary = vocabulary
        self._max_events = _check.whole("max_events", max_events, 1)
        self._max_items = _MAX_ITEMS * max(1, self._max_events / MAX_EVENTS)
        self._items = 0
        self._file = file and os.path.realpath(file)
        self._file_notes: list[str] = []

    @staticmethod
    def open(path: str | os.PathLike[str], *, max_events: int = MAX_EVENTS) -> Trace:
        """Read a saved trace, also one that a crash cut short or that is still being written."""
        from lorakit.tracing.reader import TraceReader  # which brings pydantic

        source = checked_path(path)
        try:
            with source.open("rb") as file:
                reader = TraceReader(source, file)
                trace = Trace(reader.header, reader.vocabulary, max_events, source)
                trace.dropped, trace._file_notes = reader.dropped, reader.notes
                for event in reader.events():
                    trace._keep(event)
        except OSError as error:
            raise TraceError(f"Cannot read {source}: {first_line(error)}.") from None
        return trace

    @property
    def model(self) -> str:
        return self._header.model

    @property
    def notes(self) -> list[str]:
        """A sentence for each way in which the trace is incomplete."""
        dropped = (
            f"Dropped the oldest {counted(self.dropped, 'event')} to bound memory. A larger max_events keeps more."
        )
        return [dropped, *self._file_notes] if self.dropped else [*self._file_notes]

    def explain(self, request: Completion | str | None = None) -> str:
        """Where a request's time went, and why its prefix missed the cache.

        `request` is a Completion, its id or the start of that. Left out, it is the one that ended last.
        """
        events = self.events.copy()  # the engine may be adding to them
        story = self._find(gather_histories(events), request)
        return explain(story, events, self._header, self._vocabulary, self.dropped)

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each event, as `pandas.DataFrame` takes them."""
        return [row_of(event) for event in self.events.copy()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events that are in memory as JSON Lines, for `Trace.open` and `lorakit trace`."""
        with closing(TraceWriter(self._destination(path), self._header, self._vocabulary, self.dropped)) as writer:
            for event in self.events.copy():
                writer.write(event)

    def save_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, which Perfetto opens."""
        _write(self._destination(path), json.dumps(chrome_trace(self.events.copy(), self.model)))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as a web page, with the slowest requests explained."""
        _write(self._destination(path), self._view().page())

    def _repr_html_(self) -> str:
        return self._view().html()

    def __rich__(self) -> RenderableType:
        return self._view().rich()

    def __repr__(self) -> str:
        dropped = f", {self.dropped:,} older ones dropped" if self.dropped else ""
        return f"<lorakit trace of {counted(len(self.events), 'event')}{dropped}>"

    def _view(self) -> TraceView:
        from lorakit.display.trace import TraceView

        return TraceView(self)

    def _destination(self, path: object) -> Path:
        destination = checked_path(path)
        if os.path.realpath(destination) == self._file:  # which may hold more than memory does
            raise TraceError(f"{destination} is this trace's own file, so it is left alone. Choose another name.")
        return destination

    def _keep(self, event: Event) -> None:
        self.events.append(event)
        self._items += _items_in(event)
        while len(self.events) > self._max_events or (self._items > self._max_items and len(self.events) > 1):
            count = len(self.events) // 100 + 1  # many at once, since each deletion moves the whole list
            self._items -= sum(map(_items_in, self.events[:count]))
            self.dropped += count
            del self.events[:count]

    def _find(self, stories: list[RequestHistory], request: object) -> RequestHistory:
        if request is None and stories:
            return max(stories, key=lambda story: (story.finish is not None, story.stop))
        if not isinstance(request, Completion | str | None):
            raise _check.refuse("The request to explain", "one Completion or its id", request)
        wanted = request.id if isinstance(request, Completion) else request or ""
        start = wanted.rpartition("-")[2]  # a prefix such as "chatcmpl-" is no part of it
        found = [story for story in stories if start and story.request_id.startswith(start)]
        if len(found) > 1:
            raise TraceError(f"{len(found)} requests have an id that starts with {wanted!r}. Give more of it.")
        if not found:
            missing = f"no request {wanted[:100]!r}" if stories else "no requests"
            hint = self.notes[0] if self.dropped else "It holds only what ran while it was recording."
            raise TraceError(f"This trace has {missing}. {hint}")
        return found[0]


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise _check.refuse("A trace's path", "a file's name", path)
    return as_path(path)


def _write(destination: Path, text: str) -> None:
    try:
        destination.write_text(text, encoding="utf-8")
    except OSError as error:
        raise cannot_write(destination, error) from None


def _items_in(event: Event) -> int:
    if event.kind == "decode":  # nearly every event is one, and has none
        return 0
    return sum(len(getattr(event, name, ())) for name in _ITEM_FIELDS)
