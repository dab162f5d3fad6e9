"""Answers in columns, each marked where it departs from a reference answer."""

from rich import box
from rich.console import Group
from rich.table import Table

from lorakit.display.answer import (
    legend_lines,
    statistics_line,
    text_html,
    text_rich,
    thumbnails_html,
)
from lorakit.display.colors import adapter_colors
from lorakit.display.markup import Html, aside, chip, tag, view
from lorakit.display.printable import plain
from lorakit.display.records import Answer, AnswerColumn

_MOST_TERMINAL_COLUMNS = 4
_GRID = "display:grid;grid-template-columns:repeat(auto-fit,minmax(200px,1fr));gap:16px;margin:4px 0"


class SideBySide:
    """`reference` is the answer of one of the columns."""

    def __init__(self, columns: list[AnswerColumn], reference: Answer, notes: list[str]) -> None:
        answers = [column.answer for column in columns]
        self._columns = columns
        self._reference = reference
        self._notes = [*notes, *legend_lines(answers)]
        self._colors = adapter_colors(answer.adapter for answer in answers)

    def html(self) -> str:
        grid = tag("div", *map(self._column_html, self._columns), style=_GRID)
        return view(thumbnails_html(self._reference), grid, *map(aside, self._notes))

    def rich(self) -> Group:
        tables = []
        for start in range(0, len(self._columns), _MOST_TERMINAL_COLUMNS):
            tables.append(self._table(self._columns[start : start + _MOST_TERMINAL_COLUMNS]))
        notes = [plain(note, "dim") for note in self._notes]
        return Group(*tables, *notes)

    def _column_html(self, column: AnswerColumn) -> Html:
        color = self._colors[column.answer.adapter]
        return tag(
            "div",
            chip(column.answer.adapter, color),
            text_html(column.answer, column.departure),
            *map(aside, self._footer(column)),
            style=f"border-top:2px solid {color};padding-top:4px",
        )

    def _table(self, columns: list[AnswerColumn]) -> Table:
        table = Table(box=box.SQUARE, expand=True, show_lines=True)
        texts = []
        footers = []
        for column in columns:
            label = column.answer.adapter
            table.add_column(plain(label, self._colors[label]), ratio=1, overflow="fold")
            texts.append(text_rich(column.answer, column.departure))
            footers.append(plain("\n".join(self._footer(column)), "dim"))
        table.add_row(*texts)
        table.add_row(*footers)
        return table

    def _footer(self, column: AnswerColumn) -> list[str]:
        statistics = statistics_line(column.answer)
        if column.answer is self._reference:
            return [statistics]
        if column.departure is None:
            return [f"same as {self._reference.adapter}", statistics]
        return [f"departs from {self._reference.adapter} at token {column.departure}", statistics]
