"""What `engine.evaluate` gives."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.base.checks import Checker, as_path
from lorakit.base.errors import first_line
from lorakit.base.files import refuse_other_kind, replace_atomically
from lorakit.display.findings import Findings
from lorakit.display.report import ReportView
from lorakit.display.wording import BASE
from lorakit.evaluation.options import EvaluationError
from lorakit.evaluation.results import RowResults, worse_rows
from lorakit.evaluation.spool import Spool

if TYPE_CHECKING:
    from rich.console import RenderableType

FORMAT = "lorakit-evaluation"
VERSION = 1

# By suffix: what a file is called, and how every release has begun one.
_KINDS = {
    ".html": ("an evaluation's web page", rb"<!doctype html>\n.{0,200}<title>Evaluation of "),
    ".json": ("an evaluation", rb'(\xef\xbb\xbf)?\{\s*"format":\s*"%s"' % FORMAT.encode()),
}
_KINDS[".htm"] = _KINDS[".html"]

_check = Checker(EvaluationError)


class Report:
    """How each adapter did. It draws itself in a notebook, and `print` draws it as text."""

    def __init__(self, findings: Findings, results: Spool[RowResults]) -> None:
        self._findings = findings
        self._results = results

    @staticmethod
    def open(path: str | os.PathLike[str]) -> Report:
        """Read what `save` wrote as JSON, or what `lorakit eval --json` printed."""
        path = _checked_path(path)
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise EvaluationError("Cannot read ", path, f" as JSON: {first_line(error)}.") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise EvaluationError(path, " is not an evaluation that lorakit saved.")
        if stored.get("version") != VERSION:
            raise EvaluationError(path, " is of a version that this lorakit does not know. Upgrade lorakit.")
        try:
            findings = Findings(**{each.name: stored[each.name] for each in fields(Findings)})
            return Report(findings, Spool(RowResults(**row) for row in stored.get("rows", [])))
        except (KeyError, TypeError) as error:
            raise EvaluationError(path, f" is damaged ({first_line(error)}).") from None

    @property
    def best(self) -> str:
        """The name of the adapter with the lowest loss, or with the best `rank_by`. It is "base" if none beats that."""
        return self._findings.best

    @property
    def best_source(self) -> str | None:
        """Its folder or hub id, for `load_adapter`. None for the base, a blend or a live model."""
        source: str | None = self._findings.adapters[0]["source"]
        return source

    @property
    def is_significant(self) -> bool:
        """Whether the best's lead over the second is more than noise."""
        return self._findings.is_significant

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """The rows that `skip_bad_rows` left out, each with its reason."""
        return copy.deepcopy(self._findings.skipped)

    def summary(self) -> list[dict[str, Any]]:
        """A dict of figures for each adapter and the base, the best first."""
        return copy.deepcopy(self._findings.adapters)

    def rows(self, adapter: str | None = None) -> list[dict[str, Any]]:
        """A dict for each row and adapter, or for each row of one adapter. It suits `pandas.DataFrame`."""
        names = self._findings.names if adapter is None else [self._known(adapter)]
        return [row.flat(name) for row in self._results for name in names]

    def worse(self, adapter: str | None = None, than: str = BASE) -> list[dict[str, Any]]:
        """The rows on which an adapter does worse than another, the worst first. By default the best, and the base."""
        adapter = self._findings.subject if adapter is None else self._known(adapter)
        found = worse_rows(self._results, adapter, self._known(than), self._findings.figures)
        return [row.side_by_side(adapter, than) for _, row in sorted(found, key=itemgetter(0), reverse=True)]

    def to_dict(self) -> dict[str, Any]:
        """What `lorakit eval --json` prints: everything but the rows."""
        heading = {"format": FORMAT, "version": VERSION, "best": self.best, "is_significant": self.is_significant}
        return heading | asdict(self._findings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one web page if the name ends in .html, or with every row if it ends in .json."""
        path = check_destination(path)
        pieces = self._json_pieces() if path.suffix.lower() == ".json" else [ReportView(self._findings).page()]
        try:
            replace_atomically(path, (piece.encode() for piece in pieces))
        except OSError as error:
            raise EvaluationError("Cannot write ", path, f": {first_line(error)}.") from None

    def _repr_html_(self) -> str:
        return ReportView(self._findings).html()

    def __rich__(self) -> RenderableType:
        return ReportView(self._findings).rich()

    def __str__(self) -> str:
        return ReportView(self._findings).text()

    def __repr__(self) -> str:
        findings = self._findings
        return f"Report(best={self.best!r}, adapters={len(findings.adapters)}, rows={findings.row_count})"

    def _known(self, name: str) -> str:
        _check.names("adapter", [_check.text("An adapter's name", name)], self._findings.names)
        return name

    def _json_pieces(self) -> Iterator[str]:
        """A row at a time, each on a line."""
        yield json.dumps(self.to_dict(), indent=2).removesuffix("\n}") + ',\n  "rows": ['
        for index, row in enumerate(self._results):
            yield ("," if index else "") + "\n    " + json.dumps(asdict(row))
        yield "\n  ]\n}\n"


def check_destination(given: object) -> Path:
    """A slip in the name must not destroy a file of another kind, such as the data."""
    path = _checked_path(given)
    if path.suffix.lower() not in _KINDS:
        raise EvaluationError(path, " must end in .html or .json, which says how the report is saved.")
    refuse_other_kind(path, *_KINDS[path.suffix.lower()], EvaluationError)
    return path


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise _check.refuse("A report's path", "a file's name", path)
    return as_path(path)
