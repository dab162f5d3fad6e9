"""A timeline in a terminal's cells, as wide as the terminal."""

import math
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from lorakit.display.colors import ALARM, HIT, KV_CACHE
from lorakit.display.printable import plain
from lorakit.display.records import Activity
from lorakit.display.timeline import Lane, Timeline
from lorakit.display.wording import clipped, duration

_PHASE_SYMBOLS = {
    "queue": "·",
    "adapter load": "~",
    "image": "▒",
    "prefill": "█",
    "decode": "━",
    "preemption": "┄",
}
_MARK_SYMBOLS = {"cache hit": "◆", "preempted": "✕", "eviction": "▼"}
_BARS = " ▁▂▃▄▅▆▇█"
_NAME_CHARACTERS = 13
_ID_AND_CAPTION_CELLS = 38
_FEWEST_COLUMNS = 10


@dataclass(frozen=True)
class TimelineText:
    activity: Activity

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        timeline = Timeline(self.activity, self._columns_within(options.max_width))
        yield _grid(timeline)
        symbols = _PHASE_SYMBOLS | _MARK_SYMBOLS
        yield plain("  ".join(f"{symbol} {name}" for name, symbol in symbols.items()), "dim")
        for note in timeline.notes:
            yield plain(note, "dim")

    def _columns_within(self, width: int) -> int:
        names = {clipped(request.adapter, _NAME_CHARACTERS) for request in self.activity.requests}
        return max(_FEWEST_COLUMNS, width - _ID_AND_CAPTION_CELLS - max(map(cell_len, names)))


def _grid(timeline: Timeline) -> Table:
    """Each row has a request's id, its adapter, a drawing and a caption."""
    grid = Table.grid(padding=(0, 1))
    for _ in range(4):
        grid.add_column(no_wrap=True)
    for lane in timeline.lanes:
        color = timeline.colors[lane.adapter]
        name = plain(clipped(lane.adapter, _NAME_CHARACTERS), color)
        grid.add_row(plain(lane.request_id), name, _lane(lane, color), plain(lane.caption, "dim"))
    if timeline.eviction_columns:
        grid.add_row("", "", _evictions(timeline))
    peak = max(timeline.blocks_in_use)
    caption = f"peak {peak:,} of {timeline.total_blocks:,} blocks"
    grid.add_row("KV cache", "", _cache_use(timeline, peak), plain(caption, "dim"))
    axis = "0" + duration(timeline.clock.busy_seconds).rjust(timeline.columns - 1)
    grid.add_row("", "", plain(axis, "dim"))
    return grid


def _lane(lane: Lane, color: str) -> Text:
    cells = []
    for phase in lane.phases:
        symbol = _PHASE_SYMBOLS[phase] if phase else " "
        cells.append((symbol, ALARM if phase == "preemption" else color))
    if lane.hit_column is not None:
        cells[lane.hit_column] = (_MARK_SYMBOLS["cache hit"], HIT)
    for column in lane.preemption_columns:
        cells[column] = (_MARK_SYMBOLS["preempted"], ALARM)
    return Text.assemble(*cells)


def _evictions(timeline: Timeline) -> Text:
    cells = [" "] * timeline.columns
    for column in timeline.eviction_columns:
        cells[column] = _MARK_SYMBOLS["eviction"]
    return plain("".join(cells), ALARM)


def _cache_use(timeline: Timeline, peak: int) -> Text:
    tallest = len(_BARS) - 1
    # Rounded up, so that a cache that is in use at all shows.
    heights = [math.ceil(tallest * blocks / (peak or 1)) for blocks in timeline.blocks_in_use]
    return plain("".join(_BARS[height] for height in heights), KV_CACHE)
