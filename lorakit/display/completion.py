"""One answer, with each token shaded by how unlikely the model found it."""

import base64
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group
from rich.text import Text

from lorakit.display.colors import ALARM
from lorakit.display.markup import FAINT, Html, aside, join, tag, verbatim, view
from lorakit.display.printable import plain
from lorakit.results import Completion, thumbnails_of
from lorakit.tracing.wording import adapter_label, counted, duration

_SHADING = "The stronger the shade, the less likely the token."
# A terminal's background is unknown, so each shade brings its own foreground.
_TERMINAL_SHADES = ((0.2, "black on #ff9a4d"), (0.5, "black on #ffc48a"), (0.9, "black on #ffe9cc"))
_UNDERLINING = "Underlined tokens were guessed by speculation, and accepted."
_MARK = "▶"


@dataclass(frozen=True)
class _Piece:
    text: str
    probability: float | None = None
    is_mark: bool = False
    is_drafted: bool = False


def completion_html(completion: Completion) -> str:
    return view(thumbnails_html(completion), answer_html(completion), *map(aside, _footer(completion)))


def completion_rich(completion: Completion) -> Group:
    return Group(answer_rich(completion), *(plain(line, "dim") for line in _footer(completion)))


def _footer(completion: Completion) -> list[str]:
    return [f"{adapter_label(completion.adapter)} · {facts_of(completion)}", *shading_notes([completion])]


def facts_of(completion: Completion) -> str:
    facts = [
        counted(len(completion.token_ids), "new token"),
        duration(completion.total_seconds),
        f"{completion.cached_tokens:,} of {completion.prompt_tokens:,} cached",
        f"error: {completion.error}" if completion.error else completion.finish_reason,
    ]
    return " · ".join(facts)


def shading_notes(completions: list[Completion]) -> list[str]:
    notes = [_SHADING] if any(each.logprobs and each.token_texts for each in completions) else []
    return [*notes, _UNDERLINING] if any(each.drafted for each in completions) else notes


def thumbnails_html(completion: Completion) -> Html:
    urls = (f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}" for jpeg in thumbnails_of(completion))
    style = f"display:inline-block;margin:0 6px 0 0;border:1px solid {FAINT}"
    return join(tag("img", src=url, alt=f"Image {index}", style=style) for index, url in enumerate(urls))


def answer_html(completion: Completion, marked_token: int | None = None) -> Html:
    return verbatim(*map(_piece_html, _pieces(completion, marked_token)))


def answer_rich(completion: Completion, marked_token: int | None = None) -> Text:
    return Text.assemble(*(plain(piece.text, _piece_style(piece)) for piece in _pieces(completion, marked_token)))


def _pieces(completion: Completion, marked_token: int | None) -> Iterator[_Piece]:
    yield from _text_pieces(completion, marked_token)
    for index, call in enumerate(completion.tool_calls):
        gap = "\n" if index or completion.text else ""
        yield _Piece(f"{gap}Calls {call['function']['name']}({call['function']['arguments']})")


def _text_pieces(completion: Completion, marked_token: int | None) -> Iterator[_Piece]:
    if completion.token_texts is None:
        yield _Piece(completion.text)
        return
    drafted = set(completion.drafted)
    for index, text in enumerate([*completion.token_texts, ""]):  # the mark may follow the last token
        if index == marked_token:
            yield _Piece(_MARK, is_mark=True)
        if text:
            yield _Piece(
                text, math.exp(completion.logprobs[index]) if completion.logprobs else None, is_drafted=index in drafted
            )


def _piece_html(piece: _Piece) -> str:
    if piece.is_mark:
        return tag("span", piece.text, title="departs here", style=f"color:{ALARM};user-select:none")
    text = tag("u", piece.text, style="text-decoration-style:dotted") if piece.is_drafted else piece.text
    if piece.probability is None:
        return text
    shade = f"background:rgba(255,128,0,{0.55 * (1 - piece.probability):.2f})"
    return tag("span", text, title=f"p = {piece.probability:.3g}", style=shade)


def _piece_style(piece: _Piece) -> str:
    if piece.is_mark:
        return "bold red"
    probability = 1.0 if piece.probability is None else piece.probability
    shade = next((style for limit, style in _TERMINAL_SHADES if probability < limit), "")
    return f"underline {shade}" if piece.is_drafted else shade
