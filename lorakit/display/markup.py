"""Builds HTML and SVG in which every plain string is escaped.

Styles are inline, and colours are the page's own or translucent, so that a view suits any theme and changes no other.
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
    return Html("".join(child if isinstance(child, Html) else escape(printable(child)) for child in children))


def tag(element: str, /, *children: str, **attributes: object) -> Html:
    """In an attribute's name, "_" stands for "-", and is dropped at the end."""
    pairs = (f' {name.rstrip("_").replace("_", "-")}="{join([str(value)])}"' for name, value in attributes.items())
    return Html(f"<{element}{''.join(pairs)}>{join(children)}</{element}>")


def view(*children: str) -> str:
    style = "font:13px/1.5 system-ui,sans-serif;text-align:left"
    return str(tag("div", *children, class_=f"lorakit {_NO_MATHEMATICS}", style=style))


def aside(*children: str) -> Html:
    return tag("div", *children, style="opacity:.75;font-size:12px;margin:3px 0")


def verbatim(*children: str) -> Html:
    return tag("div", *children, style=f"{MONOSPACE};white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0")


def chip(label: str, color: str) -> Html:
    return tag("span", tag("span", "● ", style=f"color:{color}"), label, style="margin-right:12px;font-weight:600")


def table(rows: Iterable[tuple[str, str]]) -> Html:
    lines = (
        tag("tr", tag("th", name, style=_CELL), tag("td", value, style=_CELL), style="background:none")
        for name, value in rows
    )
    return tag("table", *lines, style="border-collapse:collapse;margin:4px 0;font:inherit;color:inherit")


def page(title: str, body: Html) -> str:
    head = tag(
        "head", Html('<meta charset="utf-8"><meta name="color-scheme" content="light dark">'), tag("title", title)
    )
    return "<!doctype html>\n" + tag(
        "html", head, tag("body", body, style="max-width:920px;margin:16px auto"), lang="en"
    )
