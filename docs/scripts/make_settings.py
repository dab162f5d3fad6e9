"""Write what repeats the declarations of the settings: the tables of docs/reference.md, and the types for mypy."""

import re
from pathlib import Path

from lorakit.base.options import EngineOptions
from lorakit.base.settings import CHAT_SETTINGS, GENERATE_SETTINGS, ChatInputs
from lorakit.base.task_settings import CLASSIFY_SETTINGS, EmbeddingSettings, TextSettings
from lorakit.evaluation.options import EvaluationOptions
from lorakit.server.options import ServerOptions

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference.md"
KEYWORDS = ROOT / "lorakit" / "base" / "keywords.py"

TABLES = {
    "Option": EngineOptions.declared(),
    "Setting": CHAT_SETTINGS,
    "Option of `evaluate`": EvaluationOptions.declared(),
    "Setting of both": TextSettings.declared(),
    "Setting of `embed`": EmbeddingSettings.declared(),
}
TYPED_DICTS = {
    "EngineKeywords(TypedDict, total=False)": EngineOptions.declared(),
    "EvaluationKeywords(TypedDict, total=False)": EvaluationOptions.declared(),
    "ServerKeywords(TypedDict, total=False)": ServerOptions.declared(),
    # With n a call gives a list, so the overloads that give one answer leave it out.
    "OneGenerateKeywords(TypedDict, total=False)": {
        name: each for name, each in GENERATE_SETTINGS.items() if name != "n"
    },
    "OneChatKeywords(OneGenerateKeywords, total=False)": ChatInputs.declared(),
    "GenerateKeywords(OneGenerateKeywords, total=False)": {"n": GENERATE_SETTINGS["n"]},
    "ChatKeywords(OneChatKeywords, total=False)": {"n": GENERATE_SETTINGS["n"]},
    "ClassifyKeywords(TypedDict, total=False)": CLASSIFY_SETTINGS,
    "EmbedKeywords(ClassifyKeywords, total=False)": EmbeddingSettings.declared(),
}
KEYWORDS_HEADER = '''\
"""The settings as types, for mypy and editors. `make generated` writes this file from their declarations."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from re import Pattern
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    import torch
'''


def keywords():
    classes = []
    for heading, settings in TYPED_DICTS.items():
        lines = [f"    {name}: {setting.value_type.annotation} | None\n" for name, setting in settings.items()]
        classes.append(f"class {heading}:\n{''.join(lines)}")
    return "\n\n".join([KEYWORDS_HEADER, *classes])


def reference():
    """The page, with the rows under each table's heading written anew."""
    page = PAGE.read_text("utf-8")
    for title, settings in TABLES.items():
        heading = f"| {title} | Default | Meaning |\n|---|---|---|\n"
        before, after = page.split(heading)
        rows = "".join(_row(name, setting) for name, setting in settings.items())
        page = before + heading + rows + re.sub(r"\A(\|.*\n)*", "", after)
    return page


def _row(name, setting):
    link = f"See [{Path(setting.page).stem}]({setting.page})." if setting.page else ""
    meaning = " ".join(filter(None, [setting.meaning, setting.value_type.bounds, link]))
    return f"| `{name}` | {setting.default} | {meaning} |\n"


if __name__ == "__main__":
    KEYWORDS.write_text(keywords(), encoding="utf-8")
    PAGE.write_text(reference(), encoding="utf-8")
