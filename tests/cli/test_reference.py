import runpy
from pathlib import Path
from typing import Annotated

import typer

from lorakit.cli.main import app

DOCS = Path(__file__).parents[2] / "docs"
reference = runpy.run_path(str(DOCS / "scripts" / "make_cli_reference.py"))["reference"]


def test_the_page_is_current():
    assert (DOCS / "cli.md").read_text("utf-8") == reference(app), "Run `make generated`."


def test_sub_commands_are_walked_and_hidden_options_left_out():
    outer, inner = typer.Typer(add_completion=False), typer.Typer(help="A group.")
    outer.add_typer(inner, name="group")

    @inner.command()
    def leaf(
        size: Annotated[int, typer.Option(help="a | <b>", envvar="SIZE")] = 0,
        secret: Annotated[bool, typer.Option(hidden=True)] = False,
    ):
        """A leaf."""

    page = reference(outer)
    assert "| [`lorakit group leaf`](#lorakit-group-leaf) | A leaf. |\n\n## lorakit group leaf\n" in page
    assert r"| a \| \<b> Default: `0`. | `SIZE` |" in page
    assert "secret" not in page
