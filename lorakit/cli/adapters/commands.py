"""The commands. Each imports torch only when it runs."""

import json
import os
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lorakit.base.errors import AdapterError, LorakitError
from lorakit.cli.adapters import tables
from lorakit.cli.keys import AdminKey, ApiKey
from lorakit.cli.naming import adapter_folder, parse_adapter
from lorakit.cli.terminal import note, progress_bar

if TYPE_CHECKING:
    from lorakit.lora.source import AdapterSource

_FOLDER_VARIABLE = "LORAKIT_ADAPTER_DIR"
_DEFAULT_URL = "http://127.0.0.1:8000"
_ROUNDING_WORTH_SAYING = 0.05

app = typer.Typer(no_args_is_help=True, help="List, inspect, verify and export adapters, and load them on a server.")

Source = Annotated[str, typer.Argument(help="A folder, a weights file, a hub id, or a name from `adapters list`.")]
Model = Annotated[str | None, typer.Option(envvar="LORAKIT_MODEL", help="The base model that it is meant for.")]
Dtype = Literal["float32", "bfloat16", "float16"]
Url = Annotated[str, typer.Option(help="The running server.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Lenient = Annotated[
    bool,
    typer.Option(
        "--allow-unknown-fields",
        envvar="LORAKIT_ALLOW_UNKNOWN_FIELDS",
        help="Accept config fields that lorakit does not know.",
    ),
]


@app.command("list")
def list_adapters(
    folder: Annotated[Path | None, typer.Argument(help="The same as --adapter-dir.")] = None,
    adapter_dir: Annotated[
        Path | None,
        typer.Option(envvar=_FOLDER_VARIABLE, help="Default: ./adapters, or else the bundled adapters."),
    ] = None,
    model: Model = None,
    as_json: AsJson = False,
    allow_unknown_fields: Lenient = False,
) -> None:
    """Show the adapters in a folder."""
    from lorakit.lora.description import summarize
    from lorakit.lora.directory import AdapterDirectory

    directory = AdapterDirectory(adapter_folder(folder or adapter_dir) or "adapters")
    rows = []
    for name in directory.names():
        try:
            source = directory.open(name)
            rows.append({"name": name} | summarize(source, model, allow_unknown_fields))
        except AdapterError as error:
            rows.append({"name": name, "error": str(error)})
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        tables.print_list(rows)
    else:
        note(f"No subfolder of {directory.folder} holds an adapter.")


@app.command()
def inspect(
    source: Source, model: Model = None, as_json: AsJson = False, allow_unknown_fields: Lenient = False
) -> None:
    """Show what is in an adapter, the size of its update by layer, and anything suspicious."""
    from lorakit.lora.description import describe

    description = describe(_open(source), model, allow_unknown_fields)
    if as_json:
        print(json.dumps(description, indent=2))
    else:
        tables.print_description(description)


@app.command()
def verify(
    source: Source,
    model: Model = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Use this text, not the built-in ones. Can be repeated.")
    ] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference that passes.")] = 1e-3,
    quantize: Annotated[
        str | None, typer.Option(help="nf4: check on QLoRA's 4-bit base. int8: also report what an int8 base changes.")
    ] = None,
    full_model: Annotated[
        str | None, typer.Option(help="The model that a quantised base was made from, to say how far apart they are.")
    ] = None,
    as_json: AsJson = False,
    allow_unknown_fields: Lenient = False,
) -> None:
    """Run an adapter here and in PEFT, in float32. Exits with 1 if they differ, or if it changes nothing."""
    from lorakit.cli.adapters.verification import compare_with_peft

    try:
        report = compare_with_peft(_open(source), model, prompt, tolerance, allow_unknown_fields, quantize, full_model)
    except LorakitError as error:
        if as_json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        raise
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        tables.print_verification(report)
    raise typer.Exit(0 if report["ok"] else 1)


@app.command()
def convert(
    source: Source,
    output: Annotated[Path, typer.Argument(help="A new folder, or a new file whose name ends in .gguf.")],
    model: Model = None,
    dtype: Annotated[Dtype | None, typer.Option(help="The type of a GGUF file's numbers. Default: float32.")] = None,
    ollama_base: Annotated[
        str | None, typer.Option(help="The Modelfile's FROM: the base's name in Ollama, or its GGUF file.")
    ] = None,
    allow_unknown_fields: Lenient = False,
) -> None:
    """Rewrite an adapter as plain PEFT safetensors, or as GGUF for llama.cpp, and then print a Modelfile for Ollama."""
    if output.suffix.lower() == ".gguf":
        _convert_to_gguf(_open(source), output, model, dtype, ollama_base, allow_unknown_fields)
        return
    if dtype or ollama_base:
        raise AdapterError("--dtype and --ollama-base are for GGUF. End the output's name in .gguf, or leave them out.")
    from lorakit.lora import conversion

    conversion.convert(_open(source), output, allow_unknown_fields, model)
    note(f"Wrote {output}")


@app.command()
def merge(
    source: Source,
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    model: Model = None,
    dtype: Annotated[Dtype | None, typer.Option(help="The type of its weights. Default: the base's.")] = None,
    allow_unknown_fields: Lenient = False,
) -> None:
    """Merge an adapter into its base, and write a whole model with its tokenizer and chat template."""
    from lorakit.export.merge import merge as merge_adapter

    progress = partial(progress_bar, "Merging", hidden=not sys.stderr.isatty())
    rounding = merge_adapter(_open(source), output, progress, model, dtype, allow_unknown_fields)
    note(f"Wrote {output}")
    if rounding > _ROUNDING_WORTH_SAYING:
        note(f"Rounding errors are {rounding:.0%} of the size of the adapter's change. --dtype float32 avoids them.")


@app.command()
def load(
    adapter: Annotated[str, typer.Argument(help="NAME=SOURCE, SOURCE, or the NAME of the SOURCE that follows.")],
    source: Annotated[str | None, typer.Argument(help="A path in the server's adapter folders, or a hub id.")] = None,
    url: Url = _DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Load an adapter on a running server, replacing any of that name."""
    from lorakit.cli.server_client import ServerClient

    name = adapter
    if source is None:
        name, source = parse_adapter(adapter, None)
    with closing(ServerClient(url, api_key, admin_key)) as server:
        server.load(name, source)
    note(f"Loaded {name}.")


@app.command()
def unload(
    name: Annotated[str, typer.Argument(help="The adapter's name on the server.")],
    url: Url = _DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Free an adapter on a running server. Its running requests finish first."""
    from lorakit.cli.server_client import ServerClient

    with closing(ServerClient(url, api_key, admin_key)) as server:
        server.unload(name)
    note(f"Unloaded {name}.")


def _open(argument: str) -> "AdapterSource":
    from lorakit.lora.source import open_source

    folder = adapter_folder(os.environ.get(_FOLDER_VARIABLE))
    _, path_or_id = parse_adapter(argument, folder)
    source = open_source(path_or_id)
    if source.choice:
        note(source.choice)
    return source


def _convert_to_gguf(
    source: "AdapterSource",
    output: Path,
    model: str | None,
    dtype: str | None,
    ollama_base: str | None,
    allow_unknown_fields: bool,
) -> None:
    from lorakit.export.gguf_adapter import write_gguf

    modelfile = write_gguf(source, output, model, dtype, ollama_base, allow_unknown_fields)
    note(f"Wrote {output}. llama.cpp takes it with --lora. For Ollama, save this as a Modelfile:")
    print(modelfile.text, flush=True)
    if modelfile.download:
        note(f"Name Ollama's copy of the base with --ollama-base, or else fetch one: {modelfile.download}")
