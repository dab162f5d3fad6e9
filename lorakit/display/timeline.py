"""Lays a trace out on a bounded grid of lanes and columns, so that no view grows with it."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from lorakit.display.colors import adapter_colors
from lorakit.display.records import Activity, CacheSample, RequestActivity
from lorakit.display.wording import duration, short_id

MOST_LANES = 40
# Where phases share a column, the later one here is drawn.
_PRECEDENCE = ("queue", "decode", "adapter load", "preemption", "prefill", "image")


class BusyClock:
    """Counts only the time in which some request was alive: most of a trace may be idle."""

    def __init__(self, requests: list[RequestActivity]) -> None:
        # One entry in each for every unbroken period of work.
        self._starts: list[float] = []
        self._stops: list[float] = []
        self._busy_before: list[float] = []
        self.busy_seconds = 0.0
        for request in sorted(requests, key=lambda request: request.start):
            if not self._stops or request.start > self._stops[-1]:
                self._starts.append(request.start)
                self._stops.append(request.start)
                self._busy_before.append(self.busy_seconds)
            self.busy_seconds += max(0.0, request.stop - self._stops[-1])
            self._stops[-1] = max(self._stops[-1], request.stop)
        self.idle_seconds = self._stops[-1] - self._starts[0] - self.busy_seconds

    def progress(self, time: float) -> float:
        """How much of the busy time had passed, from 0 to 1."""
        period = max(0, bisect_right(self._starts, time) - 1)
        within = max(0.0, min(time, self._stops[period]) - self._starts[period])
        return (self._busy_before[period] + within) / (self.busy_seconds or 1)


@dataclass(frozen=True)
class Lane:
    request_id: str
    adapter: str
    caption: str
    phases: list[str | None]  # one for each column
    hit_column: int | None
    preemption_columns: list[int]


class Timeline:
    """Needs at least one request. With more than MOST_LANES, the slowest get the lanes."""

    def __init__(self, activity: Activity, columns: int) -> None:
        self.columns = columns
        self.clock = BusyClock(activity.requests)

        by_time_taken = sorted(activity.requests, key=lambda request: request.seconds, reverse=True)
        shown = sorted(by_time_taken[:MOST_LANES], key=lambda request: request.start)
        self.lanes = [self._lane(request) for request in shown]
        self.colors = adapter_colors(lane.adapter for lane in self.lanes)
        self.eviction_columns = self._columns_at(activity.eviction_times)

        # For each column, the most blocks in use, and the most in use or cached.
        self.blocks_in_use = [0] * columns
        self.blocks_held = [0] * columns
        self.total_blocks = max((sample.total for sample in activity.cache_samples), default=0)
        self._plot_cache(activity.cache_samples)

        self.notes = []
        request_count = len(activity.requests)
        if request_count > MOST_LANES:
            self.notes.append(
                f"The lanes are the {MOST_LANES} slowest of {request_count:,} requests.",
            )
        if self.clock.idle_seconds > self.clock.busy_seconds / 20:
            idle = duration(self.clock.idle_seconds)
            self.notes.append(f"The axis leaves out {idle} in which no request ran.")

    def _lane(self, request: RequestActivity) -> Lane:
        caption = duration(request.seconds) if request.is_finished else "unfinished"
        if request.prompt_tokens is not None:
            caption += f" · {request.cached_tokens}/{request.prompt_tokens} cached"
        return Lane(
            request_id=short_id(request.request_id),
            adapter=request.adapter,
            caption=caption,
            phases=self._phases(request),
            hit_column=None if request.hit_time is None else self._column_at(request.hit_time),
            preemption_columns=self._columns_at(request.preemption_times),
        )

    def _phases(self, request: RequestActivity) -> list[str | None]:
        phases: list[str | None] = [None] * self.columns
        half_a_column = self.clock.busy_seconds / self.columns / 2
        intervals = sorted(request.intervals, key=lambda each: _PRECEDENCE.index(each.phase))
        for interval in intervals:
            # Finding an adapter that is in memory takes a moment too, and would look like a load.
            if interval.phase == "adapter load" and interval.seconds < half_a_column:
                continue
            for column in self._columns_between(interval.start, interval.stop):
                phases[column] = interval.phase
        return phases

    def _plot_cache(self, samples: list[CacheSample]) -> None:
        stops = [sample.start for sample in samples[1:]] + [math.inf]
        for sample, stop in zip(samples, stops, strict=False):
            held = sample.in_use + sample.cached
            for column in self._columns_between(sample.start, stop):
                self.blocks_in_use[column] = max(self.blocks_in_use[column], sample.in_use)
                self.blocks_held[column] = max(self.blocks_held[column], held)

    def _column_at(self, time: float) -> int:
        return min(int(self.clock.progress(time) * self.columns), self.columns - 1)

    def _columns_at(self, times: list[float]) -> list[int]:
        return sorted({self._column_at(time) for time in times})

    def _columns_between(self, start: float, stop: float) -> range:
        return range(self._column_at(start), self._column_at(stop) + 1)
