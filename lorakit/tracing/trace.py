"""A trace: the newest events of an engine, and what can be made of them."""

from __future__ import annotations

import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.base.checks import Checker
from lorakit.base.errors import first_line
from lorakit.base.events import Event, as_row
from lorakit.display.records import Explanation, TraceSummary
from lorakit.display.trace import trace_html, trace_page, trace_rich
from lorakit.display.wording import adapter_label, counted, duration, short_id
from lorakit.results import Completion
from lorakit.tracing.chrome import chrome_trace
from lorakit.tracing.explanation import explain
from lorakit.tracing.files import CHROME_FILE, HTML_FILE, checked_path
from lorakit.tracing.header import Header, TraceError
from lorakit.tracing.request_history import RequestHistory, gather_histories
from lorakit.tracing.summary import summarize
from lorakit.tracing.vocabulary import Vocabulary
from lorakit.tracing.writer import TraceWriter

if TYPE_CHECKING:
    from rich.console import RenderableType

MAX_EVENTS = 200_000
# Long prompts could fill the memory with few events, so ids and keys have their own limit.
_MAX_ITEMS = 2_000_000
_ITEM_FIELDS = ("prompt_token_ids", "token_ids", "block_keys", "fingerprints")
_MOST_EXPLAINED_ON_A_PAGE = 10

_check = Checker(TraceError)


class Trace:
    """Made by `engine.trace()`, or read from a file by `Trace.open`.

    `events` lists the newest events in order, and `dropped` counts the older ones that made way.
    """

    def __init__(
        self,
        header: Header,
        vocabulary: Vocabulary,
        max_events: int,
        file: Path | None,
    ) -> None:
        # An engine may be adding to these on another thread, so each reader works on a copy.
        self.events: list[Event] = []
        self.dropped = 0
        self._header = header
        self._vocabulary = vocabulary
        self._max_events = _check.whole("max_events", max_events, 1)
        self._max_items = _MAX_ITEMS * max(1, self._max_events / MAX_EVENTS)
        self._items = 0
        self._own_file = os.path.realpath(file) if file else None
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
                trace.dropped = reader.dropped
                for event in reader.events():
                    trace._keep(event)
        except OSError as error:
            raise TraceError("Cannot read ", source, f": {first_line(error)}.") from None
        trace._file_notes = reader.notes
        return trace

    @property
    def model(self) -> str:
        return self._header.model

    @property
    def notes(self) -> list[str]:
        """A sentence for each way in which the trace is incomplete."""
        notes = []
        if self.dropped:
            dropped = counted(self.dropped, "event")
            cure = "A larger max_events keeps more."
            notes.append(f"Dropped the oldest {dropped} to bound memory. {cure}")
        return notes + self._file_notes

    def explain(self, request: Completion | str | None = None) -> str:
        """Where a request's time went, and why its prefix missed the cache.

        `request` is a Completion, its id or the start of that. Left out, it is the last that ended.
        """
        events = self.events.copy()
        history = self._find(gather_histories(events), request)
        return self._explain(history, events)

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each event, as `pandas.DataFrame` takes them."""
        return [as_row(event) for event in self.events.copy()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events in memory as JSON Lines, for `Trace.open` and `lorakit trace`."""
        writer = TraceWriter(self._destination(path), self._header, self._vocabulary, self.dropped)
        with closing(writer):
            for event in self.events.copy():
                writer.write(event)

    def save_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, which Perfetto opens."""
        destination = self._destination(path)
        CHROME_FILE.write(destination, json.dumps(chrome_trace(self.events.copy(), self.model)))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as a web page, with the slowest requests explained."""
        destination = self._destination(path)
        events = self.events.copy()
        histories = gather_histories(events)
        slowest = sorted(histories, key=lambda history: history.seconds, reverse=True)
        explanations = [
            Explanation(_heading(history), self._explain(history, events))
            for history in slowest[:_MOST_EXPLAINED_ON_A_PAGE]
        ]
        summary = summarize(self.model, events, histories, self.notes)
        HTML_FILE.write(destination, trace_page(summary, explanations))

    def _repr_html_(self) -> str:
        return trace_html(self._summary())

    def __rich__(self) -> RenderableType:
        return trace_rich(self._summary())

    def __repr__(self) -> str:
        dropped = f", {self.dropped:,} older ones dropped" if self.dropped else ""
        return f"<lorakit trace of {counted(len(self.events), 'event')}{dropped}>"

    def _summary(self) -> TraceSummary:
        events = self.events.copy()
        return summarize(self.model, events, gather_histories(events), self.notes)

    def _explain(self, history: RequestHistory, events: list[Event]) -> str:
        return explain(history, events, self._header, self._vocabulary, self.dropped)

    def _destination(self, path: object) -> Path:
        destination = checked_path(path)
        if os.path.realpath(destination) == self._own_file:  # which may hold more than memory does
            raise TraceError(
                destination,
                " is this trace's own file, so it is left alone. Choose another name.",
            )
        return destination

    def _keep(self, event: Event) -> None:
        self.events.append(event)
        self._items += _count_items(event)
        while self._is_over_limit():
            count = len(self.events) // 100 + 1  # many at once, since each deletion moves the list
            self._items -= sum(map(_count_items, self.events[:count]))
            self.dropped += count
            del self.events[:count]

    def _is_over_limit(self) -> bool:
        if len(self.events) > self._max_events:
            return True
        return self._items > self._max_items and len(self.events) > 1  # the newest always stays

    def _find(self, histories: list[RequestHistory], request: object) -> RequestHistory:
        if not isinstance(request, Completion | str | None):
            raise _check.refuse("The request to explain", "one Completion or its id", request)
        if not histories:
            raise self._not_found("no requests")
        if request is None:
            return max(histories, key=lambda history: (history.finish is not None, history.stop))
        wanted = request.id if isinstance(request, Completion) else request
        start = wanted.replace("_", "-").rpartition("-")[2]  # a server puts "chatcmpl-" or the like before the id
        found = [history for history in histories if start and history.request_id.startswith(start)]
        if not found:
            raise self._not_found(f"no request {wanted[:100]!r}")
        if len(found) > 1:
            raise TraceError(
                f"{len(found)} requests have an id that starts with {wanted!r}. Give more of it.",
            )
        return found[0]

    def _not_found(self, missing: str) -> TraceError:
        hint = self.notes[0] if self.dropped else "It holds only what ran while it was recording."
        return TraceError(f"This trace has {missing}. {hint}")


def _heading(history: RequestHistory) -> str:
    adapter = adapter_label(history.adapter)
    return f"{short_id(history.request_id)} on {adapter}, {duration(history.seconds)}"


def _count_items(event: Event) -> int:
    if event.kind == "decode":  # nearly every event is one, and has none
        return 0
    return sum(len(getattr(event, name, ())) for name in _ITEM_FIELDS)
