"""A timeline as SVG: a lane for each request, over a plot of the KV cache."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from lorakit.display.colors import ALARM, HIT, KV_CACHE
from lorakit.display.markup import FAINT, MONOSPACE, Html, aside, join, tag
from lorakit.display.records import Activity
from lorakit.display.timeline import Lane, Timeline
from lorakit.display.wording import clipped, duration

# All in pixels. A column is one pixel wide.
_COLUMNS = 580
_MARGIN = 160  # for labels, on each side
_LANE_HEIGHT = 20
_PLOT_HEIGHT = 60
_GAP = 20

_TICKS = 4
# How each phase is stroked, in its adapter's colour unless it names another.
_STROKES: dict[str, dict[str, object]] = {
    "queue": {"stroke_width": 2},
    "adapter load": {"stroke_width": 6, "stroke_dasharray": "2 2"},
    "image": {"stroke_width": 14, "stroke_dasharray": "1 1"},
    "prefill": {"stroke_width": 14},
    "decode": {"stroke_width": 8, "stroke_opacity": 0.55},
    "preemption": {"stroke_width": 3, "stroke_dasharray": "4 2", "stroke": ALARM},
}


def timeline_html(activity: Activity) -> Html:
    """The drawing, its legend, and what it leaves out."""
    timeline = Timeline(activity, _COLUMNS)
    return join([_drawing(timeline), aside(_legend()), *map(aside, timeline.notes)])


def _drawing(timeline: Timeline) -> Html:
    plot_top = len(timeline.lanes) * _LANE_HEIGHT + _GAP
    bottom = plot_top + _PLOT_HEIGHT
    width = _COLUMNS + 2 * _MARGIN
    shapes = list(_axis(timeline, bottom))
    for index, lane in enumerate(timeline.lanes):
        shapes.append(_lane(lane, index, timeline.colors[lane.adapter]))
    shapes += _cache_use(timeline, plot_top)
    return tag(
        "svg",
        tag("g", *shapes, transform=f"translate({_MARGIN})"),
        viewBox=f"0 0 {width} {bottom + _GAP}",
        role="img",
        aria_label="A timeline of requests, over the use of the KV cache",
        fill="currentColor",
        style=f"display:block;width:100%;max-width:{width}px;font-size:11px;margin-top:6px",
    )


def _legend() -> Html:
    samples = {phase: _phase_path(phase, "M0 8h18", "currentColor") for phase in _STROKES}
    samples["cache hit"] = _hit_mark(9, 8)
    samples["preempted"] = _preemption_marks([9], 8)
    samples["eviction"] = _eviction_marks([9], 12)
    entries = []
    for name, sample in samples.items():
        icon = tag("svg", sample, width=22, height=16, style="vertical-align:-4px")
        entries.append(tag("span", icon, name, style="margin-right:12px"))
    return join(entries)


def _axis(timeline: Timeline, bottom: int) -> Iterator[Html]:
    for tick in range(_TICKS + 1):
        x = _COLUMNS * tick // _TICKS
        label = duration(timeline.clock.busy_seconds * tick / _TICKS) if tick else "0"
        yield tag("path", d=f"M{x} 0V{bottom + 3}", stroke=FAINT)
        yield tag("text", label, x=x, y=bottom + 15, text_anchor="middle", opacity=0.75)


def _lane(lane: Lane, index: int, color: str) -> Html:
    y = index * _LANE_HEIGHT + _LANE_HEIGHT // 2
    baseline = y + 4
    adapter = clipped(lane.adapter, 13)
    shapes = [
        tag("title", f"{lane.request_id} on {clipped(lane.adapter, 80)}: {lane.caption}"),
        tag("text", lane.request_id, x=-_MARGIN, y=baseline, opacity=0.75, style=MONOSPACE),
        tag("text", adapter, x=62 - _MARGIN, y=baseline, fill=color, font_weight=600),
    ]
    for phase, outline in _phase_outlines(lane, y).items():
        shapes.append(_phase_path(phase, outline, color))
    if lane.hit_column is not None:
        shapes.append(_hit_mark(lane.hit_column, y))
    if lane.preemption_columns:
        shapes.append(_preemption_marks(lane.preemption_columns, y))
    shapes.append(tag("text", lane.caption, x=_COLUMNS + 10, y=baseline, opacity=0.75))
    return tag("g", *shapes)


def _phase_outlines(lane: Lane, y: int) -> dict[str, str]:
    """One path for all the runs of each phase, which keeps a notebook's file small."""
    outlines: dict[str, str] = defaultdict(str)
    x = 0
    for phase, run in groupby(lane.phases):
        width = len(list(run))
        if phase:
            outlines[phase] += f"M{x} {y}h{width}"
        x += width
    return outlines


def _phase_path(phase: str, outline: str, color: str) -> Html:
    attributes = {"stroke": color, **_STROKES[phase]}
    return tag("path", d=outline, **attributes)


def _cache_use(timeline: Timeline, top: int) -> Iterator[Html]:
    peak = max(timeline.blocks_held)
    bottom = top + _PLOT_HEIGHT
    yield _area(timeline.blocks_held, peak, bottom, opacity=0.3)
    yield _area(timeline.blocks_in_use, peak, bottom, opacity=0.75)
    if timeline.eviction_columns:
        yield _eviction_marks(timeline.eviction_columns, top - 1)
    yield tag("text", "KV cache", x=-_MARGIN, y=top + 10, font_weight=600)
    yield _area_key("cached", top + 18, opacity=0.3)
    yield _area_key("in use", top + 35, opacity=0.85)
    scale = f"{peak:,} of {timeline.total_blocks:,} blocks"
    yield tag("text", scale, x=_COLUMNS + 10, y=top + 8, opacity=0.75)


def _area(blocks: list[int], peak: int, bottom: int, opacity: float) -> Html:
    heights = [round(_PLOT_HEIGHT * count / (peak or 1)) for count in blocks]
    outline = f"M0 {bottom}"
    for height, run in groupby(heights):
        outline += f"V{bottom - height}h{len(list(run))}"
    return tag("path", d=f"{outline}V{bottom}z", fill=KV_CACHE, opacity=opacity)


def _area_key(name: str, y: int, opacity: float) -> Html:
    square = tag("rect", x=-_MARGIN, y=y, width=10, height=10, fill=KV_CACHE, opacity=opacity)
    return join([square, tag("text", name, x=15 - _MARGIN, y=y + 9, opacity=0.75)])


def _hit_mark(x: int, y: int) -> Html:
    diamond = f"M{x} {y - 6}l6 6-6 6-6-6z"
    return tag("path", d=diamond, fill=HIT, stroke="white", class_="hit")


def _preemption_marks(columns: list[int], y: int) -> Html:
    crosses = "".join(f"M{x - 4} {y - 4}l8 8m0-8l-8 8" for x in columns)
    return tag("path", d=crosses, stroke=ALARM, stroke_width=2.5, class_="preempt")


def _eviction_marks(columns: list[int], y: int) -> Html:
    triangles = "".join(f"M{x} {y}l-4-8h8z" for x in columns)
    return tag("path", d=triangles, fill=ALARM, class_="evict")
