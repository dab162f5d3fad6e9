"""The families on the fast path, as `lorakit models` and the docs list them."""

import inspect
from dataclasses import dataclass

from lorakit.models.families import FAMILIES
from lorakit.models.vision.families import VISION_FAMILIES


@dataclass(frozen=True)
class Entry:
    model_types: tuple[str, ...]
    summary: str


def language_families() -> list[Entry]:
    return _entries(FAMILIES)


def vision_families() -> list[Entry]:
    return _entries(VISION_FAMILIES)


def _entries(families: dict[str, type]) -> list[Entry]:
    """One for each file. Its summary is the first paragraph of that file's docstring."""
    model_types: dict[str, list[str]] = {}
    for model_type, family in sorted(families.items()):
        docstring = inspect.getdoc(inspect.getmodule(family)) or ""
        summary = " ".join(docstring.partition("\n\n")[0].split())
        model_types.setdefault(summary, []).append(model_type)
    return [Entry(tuple(names), summary) for summary, names in model_types.items()]
