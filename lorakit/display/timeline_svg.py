"""A timeline as SVG: a lane for each request, over a plot of the K/V pool."""

from collections.abc import Iterator
from itertools import groupby

from lorakit.display.colors import ALARM, HIT, POOL
from lorakit.display.markup import FAINT, MONOSPACE, Html, join, tag
from lorakit.display.timeline import Lane, Timeline
from lorakit.tracing.wording import clipped, duration

COLUMNS = 580
_LEFT, _RIGHT = 160, 160
_LANE_HEIGHT, _PLOT_HEIGHT, _GAP = 20, 60, 20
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


def timeline_svg(timeline: Timeline) -> Html:
    plot_top = len(timeline.lanes) * _LANE_HEIGHT + _GAP
    bottom = plot_top + _PLOT_HEIGHT
    lanes = (_lane(lane, index, timeline.colors[lane.adapter]) for index, lane in enumerate(timeline.lanes))
    width = _LEFT + COLUMNS + _RIGHT
    return tag(
        "svg",
        tag("g", *_axis(timeline, bottom), *lanes, *_pool(timeline, plot_top), transform=f"translate({_LEFT})"),
        viewBox=f"0 0 {width} {bottom + _GAP}",
        role="img",
        aria_label="A timeline of requests, over the use of the K/V pool",
        fill="currentColor",
        style=f"display:block;width:100%;max-width:{width}px;font-size:11px;margin-top:6px",
    )


def legend() -> Html:
    samples = {phase: tag("path", d="M0 8h18", **{"stroke": "currentColor"} | how) for phase, how in _STROKES.items()}
    samples |= {"cache hit": _hits([9], 8), "preempted": _crosses([9], 8), "eviction": _triangles([9], 12)}
    entries = (
        tag(
            "span",
            tag("svg", sample, width=22, height=16, style="vertical-align:-4px"),
            name,
            style="margin-right:12px",
        )
        for name, sample in samples.items()
    )
    return join(entries)


def _axis(timeline: Timeline, bottom: int) -> Iterator[Html]:
    for tick in range(_TICKS + 1):
        x, label = COLUMNS * tick // _TICKS, duration(timeline.clock.busy_seconds * tick / _TICKS) if tick else "0"
        yield tag("path", d=f"M{x} 0V{bottom + 3}", stroke=FAINT)
        yield tag("text", label, x=x, y=bottom + 15, text_anchor="middle", opacity=0.75)


def _lane(lane: Lane, index: int, color: str) -> Html:
    y = index * _LANE_HEIGHT + _LANE_HEIGHT // 2
    runs: dict[str, str] = {}
    for phase, group in groupby(range(COLUMNS), key=lambda column: lane.phases[column]):
        if phase:
            columns = list(group)
            runs[phase] = runs.get(phase, "") + f"M{columns[0]} {y}h{len(columns)}"
    return tag(
        "g",
        tag("title", f"{lane.request} on {clipped(lane.adapter, 80)}: {lane.facts}"),
        tag("text", lane.request, x=-_LEFT, y=y + 4, opacity=0.75, style=MONOSPACE),
        tag("text", clipped(lane.adapter, 13), x=62 - _LEFT, y=y + 4, fill=color, font_weight=600),
        *(tag("path", d=path, **{"stroke": color} | _STROKES[phase]) for phase, path in runs.items()),
        "" if lane.hit is None else _hits([lane.hit], y),
        _crosses(lane.preemptions, y) if lane.preemptions else "",
        tag("text", lane.facts, x=COLUMNS + 10, y=y + 4, opacity=0.75),
    )


def _pool(timeline: Timeline, top: int) -> Iterator[Html]:
    peak = max(timeline.blocks_held)
    for blocks, opacity in ((timeline.blocks_held, 0.3), (timeline.blocks_in_use, 0.75)):
        heights = (round(_PLOT_HEIGHT * count / (peak or 1)) for count in blocks)
        outline = "".join(f"V{top + _PLOT_HEIGHT - height}h{len(list(run))}" for height, run in groupby(heights))
        yield tag("path", d=f"M0 {top + _PLOT_HEIGHT}{outline}V{top + _PLOT_HEIGHT}z", fill=POOL, opacity=opacity)
    if timeline.evictions:
        yield _triangles(timeline.evictions, top - 1)
    yield tag("text", "K/V pool", x=-_LEFT, y=top + 10, font_weight=600)
    for line, (name, opacity) in enumerate((("cached", 0.3), ("in use", 0.85)), start=1):
        yield tag("rect", x=-_LEFT, y=top + 1 + 17 * line, width=10, height=10, fill=POOL, opacity=opacity)
        yield tag("text", name, x=15 - _LEFT, y=top + 10 + 17 * line, opacity=0.75)
    yield tag("text", f"{peak:,} of {timeline.pool_blocks:,} blocks", x=COLUMNS + 10, y=top + 8, opacity=0.75)


def _hits(columns: list[int], y: int) -> Html:
    outline = "".join(f"M{x} {y - 6}l6 6-6 6-6-6z" for x in columns)
    return tag("path", d=outline, fill=HIT, stroke="white", class_="hit")


def _crosses(columns: list[int], y: int) -> Html:
    outline = "".join(f"M{x - 4} {y - 4}l8 8m0-8l-8 8" for x in columns)
    return tag("path", d=outline, stroke=ALARM, stroke_width=2.5, class_="preempt")


def _triangles(columns: list[int], y: int) -> Html:
    return tag("path", d="".join(f"M{x} {y}l-4-8h8z" for x in columns), fill=ALARM, class_="evict")
