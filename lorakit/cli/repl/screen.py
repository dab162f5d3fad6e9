"""Shows answers on standard output: as Markdown on a terminal, and unchanged in a pipe."""

import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import TypeAlias

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.text import Text

from lorakit.cli.terminal import console, harmless, plain_answer

Write: TypeAlias = Callable[[str], None]

_FRAME_SECONDS = 0.05
# Drawing pauses the engine, so a long block is redrawn less often.
_DRAWING_SHARE = 0.03
# These stay as the model wrote them: rich would hide HTML and a link's target, and an entity can spell a control code.
_LITERAL_SYNTAX = ["html_block", "html_inline", "entity", "link", "image", "autolink", "reference"]
_PARSER = MarkdownIt().enable(["table", "strikethrough"]).disable(_LITERAL_SYNTAX)


def answer_writer() -> AbstractContextManager[Write]:
    screen = console()
    if sys.stdout.isatty() and screen.is_interactive:
        return _markdown(screen)
    return plain_answer()


@contextmanager
def _markdown(screen: Console) -> Iterator[Write]:
    live = Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False)
    stream = _MarkdownStream(live)
    keys_hidden = _keys_hidden() if sys.stdin.isatty() else nullcontext()
    try:
        with keys_hidden, live:
            yield stream.write
    finally:
        stream.finish()


@contextmanager
def _keys_hidden() -> Iterator[None]:
    """An echoed key would move the cursor under the redrawing. What is typed still reaches the next prompt."""
    before = termios.tcgetattr(sys.stdin)
    quiet = before.copy()
    quiet[tty.LFLAG] &= ~termios.ECHO
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


class _MarkdownStream:
    """Prints each finished block for good and redraws only the last, since lines that scroll away cannot be redrawn."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._console = live.console
        self._open_text = ""
        self._next_frame = 0.0

    def write(self, text: str) -> None:
        self._open_text += harmless(text)
        started = time.monotonic()
        if started >= self._next_frame and self._open_text:
            self._draw()
            drawing_seconds = time.monotonic() - started
            self._next_frame = started + max(_FRAME_SECONDS, drawing_seconds / _DRAWING_SHARE)

    def finish(self) -> None:
        *finished, last = _blocks(self._open_text + "\n")
        self._print(finished)
        self._console.print(Text("\n").join(self._lines(last)))

    def _draw(self) -> None:
        *finished, self._open_text = _blocks(self._open_text)
        height = max(self._console.height - 2, 1)
        visible = self._lines(self._open_text)[-height:]
        self._live.update(Text("\n").join(visible))
        self._print(finished)
        self._live.refresh()

    def _print(self, blocks: list[str]) -> None:
        for block in blocks:
            self._console.print(Text("\n").join([*self._lines(block), Text()]))

    def _lines(self, block: str) -> list[Text]:
        """Without the blank margins that rich adds, which would be copied with the text."""
        rendered = self._console.render_lines(_renderable(block), pad=False)
        lines = []
        for segments in rendered:
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            lines.append(line)
        filled = [index for index, line in enumerate(lines) if line]
        if not filled:  # a bare "1." or "#" is an answer too, though it is empty as Markdown
            return [Text(block.strip())]
        return lines[filled[0] : filled[-1] + 1]


def _blocks(text: str) -> list[str]:
    """Its top-level blocks. An unfinished line starts none, since its next character may change what it is."""
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    edges = [0, *starts[1:], len(lines)]
    return ["\n".join(lines[start:stop]) for start, stop in pairwise(edges)]


def _renderable(block: str) -> Markdown:
    markdown = Markdown("", code_theme="ansi_dark")  # the terminal's own colours, on its own background
    markdown.parsed = _PARSER.parse(block)
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # a model means its line breaks, in verse and in bare SQL
                child.type = "hardbreak"
            elif child.tag in ("em", "strong") and child.markup != "**":  # more often 2*3*4, or __init__
                child.type = "text"
                child.tag = ""
                child.nesting = 0
                child.content = child.markup
    return markdown
