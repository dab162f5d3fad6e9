"""An evaluation, drawn for a notebook, a web page or a terminal."""

import io
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table

from lorakit.display import findings as words
from lorakit.display.curves import curves_html, curves_of, curves_text
from lorakit.display.findings import LOWER_IS_BETTER, Findings
from lorakit.display.markup import FAINT, Html, aside, join, page, tag, verbatim, view
from lorakit.display.printable import plain
from lorakit.display.wording import BASE, clipped, counted

_ROWS_IN_A_TERMINAL = 5
_CHARACTERS_IN_A_TERMINAL = 240
_CHARACTERS_ON_A_PAGE = 2000
_MOST_SKIPPED_SHOWN = 10
_TEXT_WIDTH = 100

_TABLE = "border-collapse:collapse;margin:8px 0;font:inherit;color:inherit"
_CELL = f"padding:3px 16px 3px 0;vertical-align:top;border:0;border-bottom:1px solid {FAINT}"


class ReportView:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def page(self) -> str:
        title = f"Evaluation of {self._findings.data or self._findings.model}"
        return page(title, Html(self.html()))

    def html(self) -> str:
        findings = self._findings
        first, *rest = words.verdict(findings)
        plots = [curves_of(findings, figure) for figure in findings.figures]
        return view(
            tag("div", first, style="font-size:16px;font-weight:600"),
            tag("div", " ".join(rest)),
            aside(words.heading(findings)),
            self._ranking_html(),
            curves_html([curves for curves in plots if curves]),
            self._worse_html(),
            *map(aside, self._notes()),
        )

    def rich(self) -> Group:
        findings = self._findings
        first, *rest = words.verdict(findings)
        parts: list[RenderableType] = [plain(words.heading(findings), "dim"), self._ranking_rich()]
        if curves := curves_of(findings, findings.rank_by):
            parts += [curves_text(curves), ""]
        if findings.subject != BASE:
            parts.append(plain(self._worse_heading(_ROWS_IN_A_TERMINAL)))
        if findings.worse:
            parts.append(self._worse_rich())
        parts += [plain(note, "dim") for note in self._notes()]
        # Last, since a terminal shows the end.
        return Group(*parts, "", plain(first, "bold"), *map(plain, rest))

    def text(self) -> str:
        file = io.StringIO()
        Console(file=file, width=_TEXT_WIDTH, color_system=None, force_jupyter=False).print(
            self.rich(),
        )
        return "\n".join(line.rstrip() for line in file.getvalue().splitlines())

    def _ranking(self) -> tuple[list[str], list[list[tuple[str, bool]]]]:
        """The headings, and each cell with whether it is the best of its column."""
        findings = self._findings
        headings = ["adapter", *map(words.label, findings.figures), "worse rows", ""]
        rows = []
        for line in findings.adapters:
            is_best = line["name"] == findings.best
            cells = [(line["name"], is_best)]
            cells += [(words.number(each, line[each]), self._leads(line, each)) for each in findings.figures]
            cells.append(("-" if line["name"] == BASE else f"{line['worse_rows']:,}", False))
            cells.append(("best" if is_best else words.standing(line), is_best))
            rows.append(cells)
        return headings, rows

    def _leads(self, line: dict[str, Any], figure: str) -> bool:
        values = {each[figure] for each in self._findings.adapters} - {None}
        if figure == "drift" or len(values) < 2:  # the base has none, and that is no merit
            return False
        return bool(line[figure] == (min(values) if figure in LOWER_IS_BETTER else max(values)))

    def _ranking_html(self) -> Html:
        headings, rows = self._ranking()
        lines: list[Html] = []
        for cells in [[(heading, True) for heading in headings], *rows]:
            tags = []
            for index, (text, is_bold) in enumerate(cells):
                side = "right" if 0 < index < len(cells) - 1 else "left"
                style = f"{_CELL};text-align:{side};font-weight:{600 if is_bold else 400}"
                tags.append(tag("td" if lines else "th", text, style=style))
            lines.append(tag("tr", *tags, style="background:none"))
        return tag("table", *lines, style=f"{_TABLE};font-variant-numeric:tabular-nums")

    def _ranking_rich(self) -> Table:
        headings, rows = self._ranking()
        table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
        for index, heading in enumerate(headings):
            is_number = 0 < index < len(headings) - 1
            # A word to a line, so that a narrow terminal has room for the names.
            stacked = plain(heading.replace(" ", "\n"))
            table.add_column(
                stacked,
                justify="right" if is_number else "left",
                overflow="fold",
                no_wrap=is_number,
            )
        for cells in rows:
            table.add_row(*(plain(text, "bold" if is_bold else "") for text, is_bold in cells))
        return table

    def _worse_heading(self, most_shown: int) -> str:
        findings = self._findings
        is_cut = findings.line(findings.subject)["worse_rows"] > most_shown
        return words.worse_heading(findings) + (f" The worst {most_shown}:" if is_cut else "")

    def _worse_columns(self) -> list[str]:
        return ["prompt", "expected", BASE, self._findings.subject]

    def _worse_cells(self, row: dict[str, Any], characters: int) -> list[tuple[str, str]]:
        """Each column's text, and what is said under it."""
        place = row["place"] if row["id"] is None else f"{row['place']}, id {clipped(str(row['id']), 40)}"
        cells = [(row["prompt"], place), (row["expected"], "")]
        for side in (row["before"], row["after"]):
            ending = "" if side.get("finish_reason") in (None, "stop", "tool_calls") else "…"
            cells.append((side.get("output", "") + ending, words.row_figures(self._findings, side)))
        return [(clipped(text.strip(), characters), footer) for text, footer in cells]

    def _worse_html(self) -> Html:
        findings = self._findings
        if findings.subject == BASE:
            return Html("")
        heading = tag(
            "div",
            self._worse_heading(words.SHOWN_ROWS),
            style="font-weight:600;margin-top:12px",
        )
        if not findings.worse:
            return heading
        style = f"{_CELL};text-align:left"
        lines = [[tag("th", name, style=style) for name in self._worse_columns()]]
        for row in findings.worse:
            cells = self._worse_cells(row, _CHARACTERS_ON_A_PAGE)
            lines.append(
                [tag("td", verbatim(text), aside(footer), style=style) for text, footer in cells],
            )
        rows = [tag("tr", *cells, style="background:none") for cells in lines]
        return join([heading, tag("table", *rows, style=f"{_TABLE};width:100%;table-layout:fixed")])

    def _worse_rich(self) -> Table:
        table = Table(box=box.SQUARE, expand=True, show_lines=True)
        for name in self._worse_columns():
            table.add_column(plain(name), ratio=1, overflow="fold")
        for row in self._findings.worse[:_ROWS_IN_A_TERMINAL]:
            cells = self._worse_cells(row, _CHARACTERS_IN_A_TERMINAL)
            table.add_row(*(Group(plain(text), plain(footer, "dim")) for text, footer in cells))
        return table

    def _notes(self) -> list[str]:
        skipped = self._findings.skipped
        notes = list(self._findings.notes)
        if skipped:
            notes.append(f"Left out: {counted(len(skipped), 'row')}.")
            notes += [f"{row['place']}: {row['reason']}" for row in skipped[:_MOST_SKIPPED_SHOWN]]
        return notes
