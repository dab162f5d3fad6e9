"""Reads a folder's chat templates, from each place where transformers keeps them."""

from pathlib import Path
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.base.files import read_bytes, read_json
from lorakit.base.hub import Repository
from lorakit.text.tokenizer import Templates

# A request can reach only these two of the named templates.
_NAMES = ("default", "tool_use")
_JINJA_FILES = {
    "chat_template.jinja": "default",
    **{f"additional_chat_templates/{name}.jinja": name for name in _NAMES},
}
TEMPLATE_FILES = (*_JINJA_FILES, "chat_template.json")


def read_templates(repository: Repository, settings_file: str | None = None) -> Templates | None:
    """From .jinja files, else from chat_template.json, where a processor used to keep its own, else from settings."""
    from_jinja = {}
    for file, name in _JINJA_FILES.items():
        if path := repository.file(file):
            from_jinja[name] = _read_source(path)
    if from_jinja:
        return normalize_templates(from_jinja)
    for file in filter(None, ("chat_template.json", settings_file)):
        if path := repository.file(file):
            return normalize_templates(read_json(path).get("chat_template"))
    return None


def normalize_templates(stated: object) -> Templates | None:
    """One spelling for each choice of templates, so that equal ones compare equal."""
    named = {}
    for name, source in _name_each(stated):
        if name in _NAMES and isinstance(source, str) and source:
            named[name] = source
    if "tool_use" in named:
        return named
    return named.get("default")


def _name_each(stated: object) -> list[tuple[Any, object]]:
    if isinstance(stated, dict):
        return list(stated.items())
    if isinstance(stated, list):  # as tokenizer_config.json has them
        entries = [entry for entry in stated if isinstance(entry, dict)]
        return [(entry.get("name"), entry.get("template")) for entry in entries]
    return [("default", stated)]


def _read_source(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise AdapterError(path, " is not UTF-8 text. Save it as that.") from None
