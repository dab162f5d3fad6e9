"""The command's arguments."""

import json
from typing import Annotated

import typer

from lorakit.base.options import EngineOptions
from lorakit.cli.flags import Flags, flag_group, flag_of

_OPTIONS = ("revision", "device", "dtype", "quantize", "max_model_len")

_option_flags = flag_group(
    "options",
    "Engine",
    {name: flag_of(EngineOptions.declared()[name]) for name in _OPTIONS},
    with_variables=True,
)


@_option_flags
def models(
    model: Annotated[
        str | None, typer.Argument(help="A hub id or a folder. An adapter stands for its base.", show_default=False)
    ] = None,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    options: Flags,
) -> None:
    """List the families on the fast path. Or say how one model would run, and its memory, without its weights."""
    engine_options = EngineOptions.parse(options)  # before torch takes its seconds to import
    from lorakit.cli.models import records, tables

    record = records.list_families() if model is None else records.describe_model(model, engine_options)
    if as_json:
        print(json.dumps(record, indent=2))
    elif model is None:
        tables.print_families(record)
    else:
        tables.print_model(record)
