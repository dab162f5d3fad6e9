"""One answer, with each token shaded by how unlikely the model found it."""

import base64
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group
from rich.text import Text

from lorakit.display.colors import ALARM
from lorakit.display.markup import FAINT, Html, aside, folded, join, tag, verbatim, view
from lorakit.display.printable import plain
from lorakit.display.records import Answer
from lorakit.display.wording import counted, duration

_SHADING = "The stronger the shade, the less likely the token."
_UNDERLINING = "Underlined tokens were guessed by speculation, and accepted."
_MARK = "▶"
# By the probability below which each applies. A terminal's background is unknown, so each shade
# brings its own foreground.
_TERMINAL_SHADES = {0.2: "black on #ff9a4d", 0.5: "black on #ffc48a", 0.9: "black on #ffe9cc"}


@dataclass(frozen=True)
class _Run:
    """Text that is drawn in one style."""

    text: str
    probability: float | None = None
    is_mark: bool = False
    is_drafted: bool = False


def answer_html(answer: Answer) -> str:
    return view(thumbnails_html(answer), text_html(answer), *map(aside, _footer(answer)))


def answer_rich(answer: Answer) -> Group:
    footer = [plain(line, "dim") for line in _footer(answer)]
    return Group(text_rich(answer), *footer)


def text_html(answer: Answer, marked_token: int | None = None) -> Html:
    text = verbatim(*map(_run_html, _runs(answer, marked_token)))
    if not answer.reasoning:
        return text
    return join([folded("Reasoning", verbatim(answer.reasoning)), text])


def text_rich(answer: Answer, marked_token: int | None = None) -> Text:
    runs = [plain(run.text, _run_style(run)) for run in _runs(answer, marked_token)]
    if answer.reasoning:
        runs.insert(0, plain(f"{answer.reasoning}\n\n", "dim"))
    return Text.assemble(*runs)


def thumbnails_html(answer: Answer) -> Html:
    style = f"display:inline-block;margin:0 6px 0 0;border:1px solid {FAINT}"
    images = []
    for index, jpeg in enumerate(answer.thumbnails):
        url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
        images.append(tag("img", src=url, alt=f"Image {index}", style=style))
    return join(images)


def statistics_line(answer: Answer) -> str:
    parts = [
        counted(answer.new_tokens, "new token"),
        duration(answer.seconds),
        f"{answer.cached_tokens:,} of {answer.prompt_tokens:,} cached",
        answer.ending,
    ]
    return " · ".join(parts)


def legend_lines(answers: list[Answer]) -> list[str]:
    lines = []
    if any(answer.logprobs and answer.token_texts for answer in answers):
        lines.append(_SHADING)
    if any(answer.drafted for answer in answers):
        lines.append(_UNDERLINING)
    return lines


def _footer(answer: Answer) -> list[str]:
    return [f"{answer.adapter} · {statistics_line(answer)}", *legend_lines([answer])]


def _runs(answer: Answer, marked_token: int | None) -> Iterator[_Run]:
    yield from _token_runs(answer, marked_token)
    for index, (name, arguments) in enumerate(answer.tool_calls):
        gap = "\n" if index or answer.text else ""
        yield _Run(f"{gap}Calls {name}({arguments})")


def _token_runs(answer: Answer, marked_token: int | None) -> Iterator[_Run]:
    if answer.token_texts is None:
        yield _Run(answer.text)
        return
    drafted = set(answer.drafted)
    for index, text in enumerate([*answer.token_texts, ""]):  # the mark may follow the last token
        if index == marked_token:
            yield _Run(_MARK, is_mark=True)
        if text:
            probability = math.exp(answer.logprobs[index]) if answer.logprobs else None
            yield _Run(text, probability, is_drafted=index in drafted)


def _run_html(run: _Run) -> str:
    if run.is_mark:
        return tag("span", run.text, title="departs here", style=f"color:{ALARM};user-select:none")
    text = run.text
    if run.is_drafted:
        text = tag("u", text, style="text-decoration-style:dotted")
    if run.probability is None:
        return text
    opacity = 0.55 * (1 - run.probability)
    shade = f"background:rgba(255,128,0,{opacity:.2f})"
    return tag("span", text, title=f"p = {run.probability:.3g}", style=shade)


def _run_style(run: _Run) -> str:
    if run.is_mark:
        return "bold red"
    shade = _terminal_shade(run.probability)
    return f"underline {shade}" if run.is_drafted else shade


def _terminal_shade(probability: float | None) -> str:
    for limit, style in _TERMINAL_SHADES.items():
        if probability is not None and probability < limit:
            return style
    return ""
