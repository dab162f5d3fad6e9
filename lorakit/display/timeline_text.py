"""A timeline in a terminal's cells, as wide as the terminal."""

from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from lorakit.base.events import Event
from lorakit.display.colors import ALARM, HIT, POOL
from lorakit.display.printable import plain
from lorakit.display.timeline import Lane, Timeline
from lorakit.tracing.request_history import RequestHistory
from lorakit.tracing.wording import adapter_label, clipped, duration

_CELLS = {"queue": "·", "adapter load": "~", "image": "▒", "prefill": "█", "decode": "━", "preemption": "┄"}
_HIT, _PREEMPTED, _EVICTION = "◆", "✕", "▼"
_LEVELS = " ▁▂▃▄▅▆▇█"
_NAME_CHARACTERS = 13
_ID_AND_FACTS_CELLS = 38
_FEWEST_COLUMNS = 10


@dataclass(frozen=True)
class TimelineText:
    events: list[Event]
    stories: list[RequestHistory]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        names = max(cell_len(clipped(adapter_label(story.adapter), _NAME_CHARACTERS)) for story in self.stories)
        columns = max(_FEWEST_COLUMNS, options.max_width - _ID_AND_FACTS_CELLS - names)
        timeline = Timeline(self.events, self.stories, columns)
        grid = Table.grid(padding=(0, 1))
        for _ in range(4):
            grid.add_column(no_wrap=True)
        for lane in timeline.lanes:
            color = timeline.colors[lane.adapter]
            name = plain(clipped(lane.adapter, _NAME_CHARACTERS), color)
            grid.add_row(plain(lane.request), name, _cells(lane, color), plain(lane.facts, "dim"))
        _add_pool(grid, timeline)
        grid.add_row("", "", plain("0" + duration(timeline.clock.busy_seconds).rjust(columns - 1), "dim"))
        yield grid
        keys = _CELLS | {"cache hit": _HIT, "preempted": _PREEMPTED, "eviction": _EVICTION}
        yield plain("  ".join(f"{cell} {name}" for name, cell in keys.items()), "dim")
        yield from (plain(note, "dim") for note in timeline.notes)


def _cells(lane: Lane, color: str) -> Text:
    cells = [(_CELLS[phase] if phase else " ", ALARM if phase == "preemption" else color) for phase in lane.phases]
    if lane.hit is not None:
        cells[lane.hit] = (_HIT, HIT)
    for column in lane.preemptions:
        cells[column] = (_PREEMPTED, ALARM)
    return Text.assemble(*cells)


def _add_pool(grid: Table, timeline: Timeline) -> None:
    if timeline.evictions:
        marks = "".join(_EVICTION if column in timeline.evictions else " " for column in range(timeline.columns))
        grid.add_row("", "", plain(marks, ALARM))
    peak = max(timeline.blocks_in_use)
    levels = "".join(_LEVELS[-(-(len(_LEVELS) - 1) * blocks // (peak or 1))] for blocks in timeline.blocks_in_use)
    facts = f"peak {peak:,} of {timeline.pool_blocks:,} blocks"
    grid.add_row("K/V pool", "", plain(levels, POOL), plain(facts, "dim"))
