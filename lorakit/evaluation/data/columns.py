"""Which of a table's columns means what."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from lorakit.evaluation.options import COLUMNS

# The columns that a row needs for each form, in the order in which they are tried.
FORMS = (
    ("chosen", "rejected"),
    ("prompt", "completion"),
    ("messages",),
    ("text", "label"),
    ("text",),
    ("input_ids",),
)
_TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks")
# Other names that TRL, ShareGPT or `lorakit generate` read.
_ALIASES = {"conversations": "messages", "image": "images", "expected": "completion"}
# By a column's name. A meaning's own name comes last, so it overrides an alias.
_MEANINGS = _ALIASES | {name: name for name in (*COLUMNS, *_TOKEN_COLUMNS)}


@dataclass(frozen=True)
class ColumnNames:
    given: Mapping[str, str]  # the user's column, by its meaning

    def pick(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """The cells that have a meaning, by that meaning."""
        by_name = {_folded(column): cell for column, cell in row.items()}
        taken = set(map(_folded, self.given.values()))
        picked = {}
        for name, meaning in _MEANINGS.items():
            if name in by_name and name not in taken and meaning not in self.given:
                picked[meaning] = row.get(name, by_name[name])
        if "labels" in picked and "input_ids" not in picked:  # transformers' name for a classifier's
            picked.setdefault("label", picked.pop("labels"))
        for meaning, column in self.given.items():
            if _folded(column) in by_name:
                picked[meaning] = row.get(column, by_name[_folded(column)])
        return picked

    def missing(self, columns: Collection[object]) -> list[str]:
        """Those that the user named, and the table lacks."""
        present = set(map(_folded, columns))
        return [column for column in self.given.values() if _folded(column) not in present]

    def forms(self, meanings: Collection[str]) -> list[tuple[str, ...]]:
        """Those for which the columns are there. A form whose columns the user named comes first."""
        possible = [form for form in FORMS if all(meaning in meanings for meaning in form)]
        return sorted(possible, key=self.given.keys().isdisjoint)


def _folded(column: object) -> str:
    """Spreadsheets have headings such as "Prompt "."""
    return str(column).strip().casefold()
