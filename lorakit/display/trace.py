"""A trace: its totals, then its timeline."""

from collections import Counter
from statistics import median

from rich.console import Group

from lorakit.base.events import DraftEvent
from lorakit.display.markup import Html, aside, page, tag, verbatim, view
from lorakit.display.printable import plain
from lorakit.display.timeline import Timeline
from lorakit.display.timeline_svg import COLUMNS, legend, timeline_svg
from lorakit.display.timeline_text import TimelineText
from lorakit.tracing.explanation import acceptance
from lorakit.tracing.request_history import RequestHistory, gather_histories, phases_of
from lorakit.tracing.trace import Trace
from lorakit.tracing.wording import adapter_label, counted, duration, short_id

_MOST_EXPLAINED = 10
_MOST_ADAPTERS = 8


class TraceView:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._events = trace.events.copy()  # the engine may be adding to them
        self._stories = gather_histories(self._events)

    def html(self) -> str:
        return view(*self._overview())

    def page(self) -> str:
        """A whole document, which also explains the slowest requests."""
        slowest = sorted(self._stories, key=lambda story: story.seconds, reverse=True)[:_MOST_EXPLAINED]
        heading = tag("p", tag("b", "The slowest requests")) if slowest else ""
        body = view(*self._overview(), heading, *map(self._explanation, slowest))
        return page(f"Trace of {self._trace.model}", Html(body))

    def rich(self) -> Group:
        timeline = [Group("", TimelineText(self._events, self._stories))] if self._stories else []
        notes = (plain(note, "yellow") for note in self._trace.notes)
        return Group(plain(self._title(), "bold"), *map(plain, self._totals()), *timeline, *notes)

    def _overview(self) -> list[Html]:
        parts = [tag("b", self._title()), *map(aside, self._totals())]
        if self._stories:
            timeline = Timeline(self._events, self._stories, COLUMNS)
            parts += [timeline_svg(timeline), aside(legend()), *map(aside, timeline.notes)]
        return [*parts, *(tag("div", tag("b", note)) for note in self._trace.notes)]

    def _explanation(self, story: RequestHistory) -> Html:
        summary = f"{short_id(story.request_id)} on {adapter_label(story.adapter)}, {duration(story.seconds)}"
        return tag("details", tag("summary", summary), verbatim(self._trace.explain(story.request_id)))

    def _title(self) -> str:
        return f"{self._trace.model}: {counted(len(self._stories), 'request')}, {counted(len(self._events), 'event')}"

    def _totals(self) -> list[str]:
        return [self._counts(), self._times(), *self._drafts()] if self._stories else []

    def _counts(self) -> str:
        stories, kinds = self._stories, Counter(event.kind for event in self._events)
        prompt_tokens = sum(story.prompt_tokens or 0 for story in stories)
        cached_tokens = sum(story.cached_tokens or 0 for story in stories)
        endings = Counter(story.finish.finish_reason for story in stories if story.finish)
        counts = [
            f"{cached_tokens:,} of {counted(prompt_tokens, 'prompt token')} cached",
            counted(sum(story.generated_tokens or 0 for story in stories), "new token"),
            counted(kinds["preempt"], "preemption"),
            counted(kinds["evict"], "eviction"),
            *([f"{endings['cancelled']:,} cancelled"] if endings["cancelled"] else []),
            *([counted(endings["error"], "error")] if endings["error"] else []),
        ]
        return " · ".join(counts)

    def _drafts(self) -> list[str]:
        by_adapter: dict[str | None, list[DraftEvent]] = {}
        for event in self._events:
            if isinstance(event, DraftEvent):
                by_adapter.setdefault(event.adapter, []).append(event)
        busiest = sorted(by_adapter, key=lambda adapter: -len(by_adapter[adapter]))[:_MOST_ADAPTERS]
        rates = (f"{adapter_label(adapter)} {acceptance(by_adapter[adapter])}" for adapter in busiest)
        return [f"Speculation: {' · '.join(rates)}"] if busiest else []

    def _times(self) -> str:
        stories = self._stories
        total = sum(story.seconds for story in stories) or 1
        shares = (
            f"{phase} {sum(story.seconds_in(phase) for story in stories) / total:.0%}" for phase in phases_of(stories)
        )
        firsts = [seconds for story in stories if story.finish and (seconds := story.finish.first_token_seconds)]
        first = f" · median first token {duration(median(firsts))}" if firsts else ""
        return f"Time in {', '.join(shares)}{first}"
