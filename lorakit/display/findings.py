"""What an evaluation found, as plain data, and the sentences that say it."""

from dataclasses import dataclass
from typing import Any

from lorakit.display.wording import BASE, clipped, counted

SHOWN_ROWS = 10
SIGNIFICANCE = 0.05
LOWER_IS_BETTER = ("loss", "drift")
SHARES = ("exact", "prefers_chosen", "reward_accuracy")  # of the rows
# The keys of a report's dicts, which a metric's name must not hide.
RESERVED_NAMES = (
    *LOWER_IS_BETTER,
    *SHARES,
    *("name", "step", "run", "source", "worse_rows", "p_value"),
    *(
        "adapter",
        "row",
        "place",
        "id",
        "prompt",
        "expected",
        "output",
        "finish_reason",
        "tokens",
        "margin",
    ),
)


@dataclass(frozen=True)
class Findings:
    model: str
    data: str | None  # the file
    row_count: int
    rank_by: str
    figures: list[str]
    adapters: list[dict[str, Any]]  # with the base, the best first
    worse: list[dict[str, Any]]  # the rows on which `subject` is furthest behind the base
    skipped: list[dict[str, Any]]
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return [line["name"] for line in self.adapters]

    @property
    def best(self) -> str:
        return self.names[0]

    @property
    def subject(self) -> str:
        """The best, leaving the base aside."""
        return next((name for name in self.names if name != BASE), BASE)

    @property
    def is_significant(self) -> bool:
        return len(self.adapters) > 1 and _is_behind(self.adapters[1])

    def line(self, name: str) -> dict[str, Any]:
        return self.adapters[self.names.index(name)]


def heading(findings: Findings) -> str:
    data = f" of {findings.data}" if findings.data else ""
    return f"{counted(findings.row_count, 'row')}{data}, on {findings.model}"


def verdict(findings: Findings) -> list[str]:
    best, *others = findings.adapters
    figure = findings.rank_by
    score = f"{label(figure)} {number(figure, best[figure])}"
    if not others:
        return [f"Only the base was scored: {score}."]
    first = (
        f"No adapter beats the base, which has {score}."
        if best["name"] == BASE
        else f"Best: {best['name']}, with {score}."
    )
    second = others[0]
    if second["p_value"] is None:
        return [first]

    gap = abs(best[figure] - second[figure])
    lead = f"{gap * 100:.1f} points" if figure in SHARES else f"{gap:.2g}"
    judgement = "more than noise" if findings.is_significant else "within the noise of these rows"
    sentences = [
        first,
        f"Its lead of {lead} over {second['name']} is {judgement} ({_p(second['p_value'])}).",
    ]
    if gap == 0:
        sentences[1] = f"It ties with {second['name']}, and its loss is no higher."
    close = [line["name"] for line in others[1:] if line["p_value"] is not None and not _is_behind(line)]
    if close:
        sentences.append(f"It cannot be told from {clipped(', '.join(close), 200)}.")
    return sentences


def worse_heading(findings: Findings) -> str:
    subject = findings.subject
    count = findings.line(subject)["worse_rows"]
    if count == 0:
        return f"{subject} is worse than the base on no row."
    return f"{subject} is worse than the base on {count:,} of {counted(findings.row_count, 'row')}."


def label(figure: str) -> str:
    return figure.replace("_", " ") if figure in RESERVED_NAMES else figure


def number(figure: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if figure in SHARES else f"{value:.4f}"


def standing(line: dict[str, Any]) -> str:
    """Whether chance could explain how far it is behind the best."""
    if line["p_value"] is None:
        return ""
    return "behind" if _is_behind(line) else "in noise"


def row_figures(findings: Findings, side: dict[str, Any]) -> str:
    """Those of one adapter on one row."""
    parts = []
    for figure in findings.figures:
        value = side.get(figure)
        if value is None or figure in ("drift", "reward_accuracy"):
            continue
        if figure == "exact":
            parts.append("exact" if value else "not exact")
        elif figure == "prefers_chosen":
            parts.append("prefers the chosen" if value else "prefers the rejected")
        else:
            parts.append(f"{figure} {value:.3f}")
    return ", ".join(parts)


def _is_behind(line: dict[str, Any]) -> bool:
    return line["p_value"] is not None and line["p_value"] < SIGNIFICANCE


def _p(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
