"""Builds HTML and SVG in which every plain string is escaped.

Styles are inline, and colours are either the page's own or translucent. So a view suits any theme,
and changes nothing around it.
"""

from collections.abc import Iterable
from html import escape

from lorakit.display.printable import printable

FAINT = "rgba(128,128,128,.3)"
MONOSPACE = "font-family:ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
# These keep a notebook from typesetting the text between two dollar signs.
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"
_CELL = "padding:3px 16px 3px 0;text-align:left;vertical-align:top;border:0"


class Html(str):
    """Markup, as opposed to text."""


def join(children: Iterable[str]) -> Html:
    return Html("".join(map(_as_html, children)))


def tag(element: str, /, *children: str, **attributes: object) -> Html:
    """In an attribute's name, "_" stands for "-", and is dropped at the end."""
    opening = element
    for keyword, value in attributes.items():
        name = keyword.rstrip("_").replace("_", "-")
        opening += f' {name}="{_as_html(str(value))}"'
    return Html(f"<{opening}>{join(children)}</{element}>")


def view(*children: str) -> str:
    """The outermost element of everything that a notebook shows."""
    style = "font:13px/1.5 system-ui,sans-serif;text-align:left"
    return str(tag("div", *children, class_=f"lorakit {_NO_MATHEMATICS}", style=style))


def aside(*children: str) -> Html:
    return tag("div", *children, style="opacity:.75;font-size:12px;margin:3px 0")


def verbatim(*children: str) -> Html:
    style = f"{MONOSPACE};white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0"
    return tag("div", *children, style=style)


def folded(summary: str, *children: str) -> Html:
    heading = tag("summary", summary, style="cursor:pointer;display:list-item;font-size:12px")
    return tag("details", heading, *children, style="opacity:.75;margin:4px 0")


def chip(label: str, color: str) -> Html:
    dot = tag("span", "● ", style=f"color:{color}")
    return tag("span", dot, label, style="margin-right:12px;font-weight:600")


def table(rows: Iterable[tuple[str, str]]) -> Html:
    lines = []
    for name, value in rows:
        cells = [tag("th", name, style=_CELL), tag("td", value, style=_CELL)]
        lines.append(tag("tr", *cells, style="background:none"))
    style = "border-collapse:collapse;margin:4px 0;font:inherit;color:inherit"
    return tag("table", *lines, style=style)


def page(title: str, content: Html) -> str:
    meta = Html('<meta charset="utf-8"><meta name="color-scheme" content="light dark">')
    head = tag("head", meta, tag("title", title))
    body = tag("body", content, style="max-width:920px;margin:16px auto")
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def _as_html(text: str) -> str:
    return text if isinstance(text, Html) else escape(printable(text))
