"""Lays a trace out on a fixed number of lanes and columns, so that no view grows with its events."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from lorakit.base.events import DecodeEvent, Event, EvictEvent, PrefillEvent
from lorakit.display.colors import colors_of
from lorakit.tracing.request_history import RequestHistory
from lorakit.tracing.wording import adapter_label, duration, short_id

MOST_LANES = 40
# Where phases share a column, the later one here is drawn.
_PRECEDENCE = ("queue", "decode", "adapter load", "preemption", "prefill", "image")


class Clock:
    """Counts only the time in which some request was alive: a notebook or a server is idle for most of a trace."""

    def __init__(self, stories: list[RequestHistory]) -> None:
        self._starts: list[float] = []
        self._stops: list[float] = []
        self._busy_before: list[float] = []
        self.busy_seconds = 0.0
        for story in sorted(stories, key=lambda story: story.start):
            if not self._stops or story.start > self._stops[-1]:
                self._starts.append(story.start)
                self._stops.append(story.start)
                self._busy_before.append(self.busy_seconds)
            self.busy_seconds += max(0.0, story.stop - self._stops[-1])
            self._stops[-1] = max(self._stops[-1], story.stop)
        self.idle_seconds = self._stops[-1] - self._starts[0] - self.busy_seconds

    def share(self, time: float) -> float:
        """How much of the busy time had passed, from 0 to 1."""
        index = max(0, bisect_right(self._starts, time) - 1)
        within = max(0.0, min(time, self._stops[index]) - self._starts[index])
        return (self._busy_before[index] + within) / (self.busy_seconds or 1)


@dataclass(frozen=True)
class Lane:
    request: str
    adapter: str
    facts: str
    phases: list[str | None]  # one for each column
    hit: int | None  # the column where it reused a prefix
    preemptions: list[int]


class Timeline:
    """Needs at least one story. With more than MOST_LANES, the slowest get the lanes."""

    def __init__(self, events: list[Event], stories: list[RequestHistory], columns: int) -> None:
        self.columns = columns
        self.clock = Clock(stories)
        slowest = sorted(stories, key=lambda story: story.seconds, reverse=True)[:MOST_LANES]
        self.lanes = [self._lane(story) for story in sorted(slowest, key=lambda story: story.start)]
        self.colors = colors_of(lane.adapter for lane in self.lanes)
        self.evictions = sorted({self._column(event.time) for event in events if isinstance(event, EvictEvent)})
        steps = {event.step: event for event in events if isinstance(event, PrefillEvent | DecodeEvent)}
        self.pool_blocks = max((step.kv_blocks_total for step in steps.values()), default=0)
        self.blocks_in_use, self.blocks_held = self._pool_use(list(steps.values()))
        self.notes = []
        if len(stories) > MOST_LANES:
            self.notes.append(f"The lanes are the {MOST_LANES} slowest of {len(stories):,} requests.")
        if self.clock.idle_seconds > self.clock.busy_seconds / 20:
            self.notes.append(f"The axis leaves out {duration(self.clock.idle_seconds)} in which no request ran.")

    def _lane(self, story: RequestHistory) -> Lane:
        phases: list[str | None] = [None] * self.columns
        for stretch in sorted(story.stretches, key=lambda stretch: _PRECEDENCE.index(stretch.phase)):
            if stretch.phase == "adapter load" and stretch.seconds * self.columns < self.clock.busy_seconds / 2:
                continue  # finding one that is in memory takes a moment too, and would look like a load
            for column in self._columns(stretch.start, stretch.stop):
                phases[column] = stretch.phase
        cached = "" if story.prompt_tokens is None else f" · {story.cached_tokens}/{story.prompt_tokens} cached"
        return Lane(
            request=short_id(story.request_id),
            adapter=adapter_label(story.adapter),
            facts=(duration(story.seconds) if story.finish else "unfinished") + cached,
            phases=phases,
            hit=self._column(story.admit.time) if story.admit and story.admit.cached_tokens else None,
            preemptions=sorted({self._column(event.time) for event in story.preemptions}),
        )

    def _pool_use(self, steps: list[PrefillEvent | DecodeEvent]) -> tuple[list[int], list[int]]:
        """Each column's most blocks in use, and most in use or cached. Between steps, the last step's hold."""
        in_use, held = [0] * self.columns, [0] * self.columns
        starts = [step.time - step.seconds for step in steps]
        for step, start, stop in zip(steps, starts, [*starts[1:], math.inf], strict=False):
            for column in self._columns(start, stop):
                in_use[column] = max(in_use[column], step.kv_blocks_in_use)
                held[column] = max(held[column], step.kv_blocks_in_use + step.kv_blocks_cached)
        return in_use, held

    def _column(self, time: float) -> int:
        return min(int(self.clock.share(time) * self.columns), self.columns - 1)

    def _columns(self, start: float, stop: float) -> range:
        return range(self._column(start), self._column(stop) + 1)
