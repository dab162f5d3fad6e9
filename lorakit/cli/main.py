"""The `lorakit` command."""

import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from lorakit.base.errors import LorakitError
from lorakit.cli.adapters import commands as adapters
from lorakit.cli.bench.command import bench
from lorakit.cli.chat import chat
from lorakit.cli.evaluate import evaluate
from lorakit.cli.generate.command import generate
from lorakit.cli.models.command import models
from lorakit.cli.serve import serve
from lorakit.cli.terminal import note, report
from lorakit.cli.trace import trace

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, chat, generate, trace, bench, models):
    app.command()(command)
app.command("eval")(evaluate)
app.add_typer(adapters.app, name="adapters")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lorakit {version('lorakit')}")
        raise typer.Exit


@app.callback()
def _lorakit(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """One base model and any number of hot-swappable LoRA adapters, in one batch."""


def main() -> None:
    warnings.showwarning = lambda message, *where, **more: note(f"Warning: {message}", style="yellow")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="lorakit")
    except (LorakitError, OSError) as error:  # a full disk, say
        report(error)
        raise SystemExit(1) from None
