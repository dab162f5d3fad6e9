"""An evaluation's figures over the steps of training, as SVG and as text."""

from dataclasses import dataclass
from itertools import cycle, pairwise

from rich.text import Text

from lorakit.display.colors import HIT, adapter_colors
from lorakit.display.findings import Findings, label, number
from lorakit.display.markup import FAINT, Html, chip, join, tag
from lorakit.display.printable import plain
from lorakit.display.wording import BASE

# In pixels.
_WIDTH = 215
_HEIGHT = 110
_LEFT = 56
_TOP = 28
_RIGHT = 20
_BOTTOM = 26
# In characters.
_COLUMNS = 56
_LINES = 8
_MARKS = "●▲■◆○△□◇"


@dataclass(frozen=True)
class Point:
    name: str
    step: int
    value: float


@dataclass(frozen=True)
class Curves:
    """One figure, with a curve for each run. The base is often so far off that it would flatten them."""

    figure: str
    runs: dict[str, list[Point]]
    base: float | None
    best: str

    @property
    def points(self) -> list[Point]:
        return [point for points in self.runs.values() for point in points]

    @property
    def steps(self) -> tuple[int, int]:
        steps = [point.step for point in self.points]
        return min(steps), max(steps)

    @property
    def values(self) -> tuple[float, float]:
        values = [point.value for point in self.points]
        return min(values), max(values)

    @property
    def title(self) -> str:
        has_base = self.base is not None and self.figure != "drift"
        return f"{label(self.figure)} by step" + (f" (base: {number(self.figure, self.base)})" if has_base else "")

    def place(self, step: int, value: float) -> tuple[float, float]:
        """From 0 to 1, rightwards and downwards."""
        first, last = self.steps
        low, high = self.values
        down = (high - value) / (high - low) if high > low else 0.5
        return (step - first) / (last - first), down


def curves_of(findings: Findings, figure: str) -> Curves | None:
    """None without two steps to draw."""
    runs: dict[str, list[Point]] = {}
    checkpoints = [line for line in findings.adapters if line["step"] is not None and line[figure] is not None]
    for line in sorted(checkpoints, key=lambda line: line["step"]):
        runs.setdefault(line["run"] or "", []).append(
            Point(line["name"], line["step"], line[figure]),
        )
    if len({line["step"] for line in checkpoints}) < 2:
        return None
    return Curves(figure, runs, findings.line(BASE)[figure], findings.best)


def curves_html(everything: list[Curves]) -> Html:
    if not everything:
        return Html("")
    runs = list(everything[0].runs)
    # Numbered, since a run may be named as the base is.
    palette = adapter_colors(f"{index:04}" for index in range(len(runs)))
    colors = {run: palette[f"{index:04}"] for index, run in enumerate(runs)}
    plots = tag(
        "div",
        *(_plot(curves, colors) for curves in everything),
        style="display:flex;flex-wrap:wrap;gap:8px",
    )
    legend = [chip(run, color) for run, color in colors.items()] if len(runs) > 1 else []
    return join([plots, *legend])


def _plot(curves: Curves, colors: dict[str, str]) -> Html:
    def pixels(step: int, value: float) -> tuple[float, float]:
        across, down = curves.place(step, value)
        return round(across * _WIDTH, 1), round(down * _HEIGHT, 1)

    first, last = curves.steps
    shapes = [tag("text", curves.title, x=0, y=-14, font_weight=600)]
    for value in dict.fromkeys(curves.values):
        _, y = pixels(first, value)
        shapes.append(tag("path", d=f"M0 {y}H{_WIDTH}", stroke=FAINT))
        shapes.append(tag("text", number(curves.figure, value), x=-10, y=y + 4, text_anchor="end"))
    for step, edge in ((first, 0), (last, _WIDTH)):
        shapes.append(tag("text", f"{step:,}", x=edge, y=_HEIGHT + 20, text_anchor="middle"))
    for run, points in curves.runs.items():
        color = colors.get(run, "currentColor")
        corners = [pixels(point.step, point.value) for point in points]
        shapes.append(
            tag(
                "polyline",
                points=" ".join(f"{x},{y}" for x, y in corners),
                fill="none",
                stroke=color,
            ),
        )
        for point, (x, y) in zip(points, corners, strict=True):
            if point.name == curves.best:
                shapes.append(
                    tag("circle", cx=x, cy=y, r=6.5, fill="none", stroke=HIT, stroke_width=2),
                )
            tooltip = tag("title", f"{point.name}: {number(curves.figure, point.value)}")
            shapes.append(tag("circle", tooltip, cx=x, cy=y, r=3, fill=color))
    return tag(
        "svg",
        tag("g", *shapes, transform=f"translate({_LEFT} {_TOP})"),
        width=_LEFT + _WIDTH + _RIGHT,
        height=_TOP + _HEIGHT + _BOTTOM,
        role="img",
        aria_label=curves.title,
        fill="currentColor",
        style="font-size:11px",
    )


def curves_text(curves: Curves) -> Text:
    grid = _grid(curves)
    low, high = curves.values
    first, last = curves.steps
    ticks = {_cell(curves, first, value)[1]: number(curves.figure, value) for value in (low, high)}
    margin = max(map(len, ticks.values()))
    lines = [f"{ticks.get(index, ''):>{margin}} │{''.join(row)}".rstrip() for index, row in enumerate(grid)]
    lines.append(f"{'':>{margin}} └{'─' * _COLUMNS}")
    lines.append(f"{'':>{margin}}  {first:<{_COLUMNS // 2},}{last:>{_COLUMNS // 2},}")
    legend = [f"{mark} {run}" for run, mark in _marks(curves).items()] if len(curves.runs) > 1 else []
    if any(point.name == curves.best for point in curves.points):
        legend.append("★ best")
    text = plain("\n".join(["   ".join([curves.title, *legend]), *lines]))
    text.highlight_words(["★"], HIT)
    return text


def _grid(curves: Curves) -> list[list[str]]:
    grid = [[" "] * _COLUMNS for _ in range(_LINES)]
    for points in curves.runs.values():
        for start, end in pairwise(points):
            left, _ = _cell(curves, start.step, start.value)
            right, _ = _cell(curves, end.step, end.value)
            for column in range(left + 1, right):
                value = start.value + (end.value - start.value) * (column - left) / (right - left)
                grid[_cell(curves, start.step, value)[1]][column] = "·"
    for run, mark in _marks(curves).items():
        for point in curves.runs[run]:
            column, line = _cell(curves, point.step, point.value)
            if grid[line][column] != "★":
                grid[line][column] = "★" if point.name == curves.best else mark
    return grid


def _marks(curves: Curves) -> dict[str, str]:
    return dict(zip(curves.runs, cycle(_MARKS)))


def _cell(curves: Curves, step: int, value: float) -> tuple[int, int]:
    across, down = curves.place(step, value)
    return round(across * (_COLUMNS - 1)), round(down * (_LINES - 1))
