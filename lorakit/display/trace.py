"""A trace: its totals, then its timeline."""

from rich.console import Group, RenderableType

from lorakit.display.markup import Html, aside, page, tag, verbatim, view
from lorakit.display.printable import plain
from lorakit.display.records import Explanation, TraceSummary
from lorakit.display.timeline_svg import timeline_html
from lorakit.display.timeline_text import TimelineText


def trace_html(summary: TraceSummary) -> str:
    return view(*_overview(summary))


def trace_page(summary: TraceSummary, slowest: list[Explanation]) -> str:
    """A whole document, which also explains the slowest requests."""
    parts = _overview(summary)
    if slowest:
        parts.append(tag("p", tag("b", "The slowest requests")))
    for heading, text in slowest:
        parts.append(tag("details", tag("summary", heading), verbatim(text)))
    return page(f"Trace of {summary.model}", Html(view(*parts)))


def trace_rich(summary: TraceSummary) -> Group:
    parts: list[RenderableType] = [plain(summary.heading, "bold"), *map(plain, summary.totals)]
    if summary.activity.requests:
        parts += ["", TimelineText(summary.activity)]
    parts += [plain(note, "yellow") for note in summary.notes]
    return Group(*parts)


def _overview(summary: TraceSummary) -> list[Html]:
    parts = [tag("b", summary.heading), *map(aside, summary.totals)]
    if summary.activity.requests:
        parts.append(timeline_html(summary.activity))
    parts += [tag("div", tag("b", note)) for note in summary.notes]
    return parts
