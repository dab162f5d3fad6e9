"""The pages of the manual, and their fenced blocks.

A block in `sh` or `python` is run, and one in `text`, `json` or `yaml` is a sample. Any other block is a mistake.
Comments right above a block mark it, one to a line:

    <!-- needs: gpu -->      It is not run. Likewise `docker` and `cluster`.
    <!-- needs: ray -->      It is run by `make test-ray` alone.
    <!-- prints: Oslo -->    Its output must hold this text.
"""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    "adapters/README.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]

_RUN, _SAMPLES = ("sh", "python"), ("text", "json", "yaml")
_MARK = re.compile(r"<!-- (?:needs: (gpu|docker|cluster|ray)|prints: (.+)) -->")
_STARTS_RAY = re.compile(r"--replicas|--ray-address|LORAKIT_(REPLICAS|RAY)|\b(import|from) ray\b|^(ray|serve) ", re.M)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    needs: str | None
    prints: list[str]

    def runs(self, on_ray=False):
        return self.language in _RUN and self.needs == ("ray" if on_ray else None)


def text_of(page, commit=None):
    if commit:
        return subprocess.check_output(["git", "show", f"{commit}:{page}"], cwd=ROOT, encoding="utf-8")
    return (ROOT / page).read_text("utf-8")


def tokens_of(page, commit=None):
    return MarkdownIt().enable("table").parse(text_of(page, commit))


def blocks_of(page, commit=None):
    blocks, marks = [], []
    for token in tokens_of(page, commit):
        place = f"{page}:{token.map[0] + 1}" if token.map else page
        if token.type == "html_block":
            marks.append(_MARK.fullmatch(token.content.strip()))
            assert marks[-1], f"{place}: this is not a mark that tests/docs/pages.py knows"
        elif token.type in ("fence", "code_block"):
            blocks.append(_block(place, token, marks))
            marks = []
        else:
            assert not marks, f"{place}: the mark above belongs to no block"
    return blocks


def _block(place, token, marks):
    assert token.info in _RUN + _SAMPLES, f"{place}: a block's language must be one of {_RUN + _SAMPLES}"
    assert token.info in _RUN or not marks, f"{place}: a sample is not run, so it takes no mark"
    needs = next((mark[1] for mark in marks if mark[1]), None)
    block = Block(place, token.info, token.content, needs, [mark[2] for mark in marks if mark[2]])
    assert not (block.runs() and _STARTS_RAY.search(block.code)), f"{place}: a block that starts Ray must be marked"
    return block


def commands_of(block):
    """One to a line, which a backslash continues, without the comments."""
    lines = (re.sub(r"(^|\s\s)#.*", "", line).strip() for line in block.code.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]
