"""Write docs/cli.md from the help text of the `lorakit` command."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from lorakit.cli.main import app

PAGE = Path(__file__).parents[1] / "cli.md"
HEADING = "# Command line\n\nThis page lists every command and flag. `make generated` writes it from the help text."


def reference(application: typer.Typer) -> str:
    command = typer.main.get_command(application)
    return "\n\n".join([HEADING, *_sections(command, "lorakit", {})]) + "\n"


def _sections(command: Any, path: str, shown: dict[str, str]) -> Iterator[str]:
    """A command, then its sub-commands. `shown` has the command under which each table first stood."""
    children = {name: child for name, child in getattr(command, "commands", {}).items() if not child.hidden}
    yield f"## {path}"
    if command.help:
        yield _escaped(inspect.cleandoc(command.help))
    arguments = [_usage(each) for each in command.params if each.param_type_name == "argument"]
    yield f"```text\n{' '.join([path, '[OPTIONS]', *(['COMMAND'] if children else arguments)])}\n```"
    if children:
        rows = [
            [_link(f"{path} {name}"), _cell((child.help or "").split("\n\n")[0])] for name, child in children.items()
        ]
        yield _table(["Command", "Job"], rows)
    for panel, rows in _panels(command).items():
        table = _table([panel, "Meaning", "Variable"], rows)
        first = shown.setdefault(table, path)
        yield table if first == path or len(rows) < 3 else f"{panel}: as for {_link(first)}."
    for name, child in children.items():
        yield from _sections(child, f"{path} {name}", shown)


def _panels(command: Any) -> dict[str, list[list[str]]]:
    panels: dict[str, list[list[str]]] = {}
    for parameter in command.params:
        if not parameter.hidden:
            panel = parameter.rich_help_panel or f"{parameter.param_type_name.title()}s"
            variable = f"`{parameter.envvar}`" if parameter.envvar else ""
            panels.setdefault(panel, []).append([_cell(f"`{_usage(parameter)}`"), _meaning(parameter), variable])
    return panels


def _usage(parameter: Any) -> str:
    """Spelt here, since Typer's own spelling changes between its versions."""
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value if parameter.required else f"[{value}]"
    names = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {value}"


def _meaning(parameter: Any) -> str:
    default = parameter.default
    if isinstance(default, bool):
        default = (parameter.opts if default else parameter.secondary_opts)[0] if parameter.secondary_opts else None
    has_default = parameter.show_default and isinstance(default, str | int | float | Path)
    ending = " Required." if parameter.required else f" Default: `{default}`." if has_default else ""
    return (_cell(parameter.help or "") + ending).strip()


def _table(headings: list[str], rows: list[list[str]]) -> str:
    used = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(line[index] for index in used) + " |" for line in lines)


def _link(path: str) -> str:
    return f"[`{path}`](#{path.replace(' ', '-')})"


def _cell(text: str) -> str:
    return _escaped(" ".join(text.split())).replace("|", r"\|")


def _escaped(text: str) -> str:
    """Help is plain text, but for its code spans."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda match: match[1] or f"\\{match[2]}", text)


if __name__ == "__main__":
    PAGE.write_text(reference(app), encoding="utf-8")
