"""Answers in columns, each marked where it departs from one of them."""

from rich import box
from rich.console import Group
from rich.table import Table

from lorakit.display.colors import colors_of
from lorakit.display.completion import answer_html, answer_rich, facts_of, shading_notes, thumbnails_html
from lorakit.display.markup import aside, chip, tag, view
from lorakit.display.printable import plain
from lorakit.results import Completion
from lorakit.tracing.wording import adapter_label

_MOST_TERMINAL_COLUMNS = 4


class SideBySide:
    def __init__(
        self, answers: list[Completion], reference: Completion, departures: list[int | None], notes: list[str]
    ) -> None:
        self._columns = list(zip(answers, departures, strict=True))
        self._reference = reference
        self._notes = [*notes, *shading_notes(answers)]
        self._colors = colors_of(adapter_label(answer.adapter) for answer in answers)

    def html(self) -> str:
        columns = []
        for answer, departure in self._columns:
            label = adapter_label(answer.adapter)
            parts = chip(label, self._colors[label]), answer_html(answer, departure)
            footer = map(aside, self._footer(answer, departure))
            style = f"border-top:2px solid {self._colors[label]};padding-top:4px"
            columns.append(tag("div", *parts, *footer, style=style))
        grid = "display:grid;grid-template-columns:repeat(auto-fit,minmax(200px,1fr));gap:16px;margin:4px 0"
        return view(thumbnails_html(self._reference), tag("div", *columns, style=grid), *map(aside, self._notes))

    def rich(self) -> Group:
        starts = range(0, len(self._columns), _MOST_TERMINAL_COLUMNS)
        tables = (self._table(self._columns[start : start + _MOST_TERMINAL_COLUMNS]) for start in starts)
        return Group(*tables, *(plain(note, "dim") for note in self._notes))

    def _table(self, columns: list[tuple[Completion, int | None]]) -> Table:
        table = Table(box=box.SQUARE, expand=True, show_lines=True)
        for answer, _ in columns:
            label = adapter_label(answer.adapter)
            table.add_column(plain(label, self._colors[label]), ratio=1, overflow="fold")
        table.add_row(*(answer_rich(*column) for column in columns))
        table.add_row(*(plain("\n".join(self._footer(*column)), "dim") for column in columns))
        return table

    def _footer(self, answer: Completion, departure: int | None) -> list[str]:
        if answer is self._reference:
            return [facts_of(answer)]
        reference = adapter_label(self._reference.adapter)
        verdict = f"same as {reference}" if departure is None else f"departs from {reference} at token {departure}"
        return [verdict, facts_of(answer)]
