"""`lorakit eval`: scores adapters on a file of examples."""

import json
import os
import pkgutil
import runpy
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from lorakit.base.errors import LorakitError, first_line
from lorakit.base.options import EngineOptions
from lorakit.cli.destinations import TraceFile, recording, refuse_same_file, writable
from lorakit.cli.flags import Flags, engine_flags, flag_group, flag_of
from lorakit.cli.naming import parse_adapter
from lorakit.cli.opening import engine_arguments
from lorakit.cli.terminal import console, note
from lorakit.evaluation.options import EvaluationOptions

# --column gives the first an entry at a time, and the second is a flag of the engine.
_WITHOUT_OWN_FLAG = ("columns", "chat_template_kwargs")
_FLAGS = {name: flag_of(each) for name, each in EvaluationOptions.declared().items() if name not in _WITHOUT_OWN_FLAG}


@engine_flags
@flag_group("scoring", "Evaluation", _FLAGS)
def evaluate(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...",
            help="Adapters, each as SOURCE or NAME=SOURCE. A training folder stands for all of its checkpoints.",
        ),
    ] = None,
    *,
    data: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The examples: JSON Lines, JSON, CSV or Parquet."),
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MEANING=NAME",
            help="A column that the file does not name as TRL does, such as prompt=question. Can be repeated.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            help="Another measure of each answer: contains, json, or a function of the output and the expected "
            "answer, as FILE.py:NAME or MODULE:NAME. Can be repeated.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Also save the report: as one web page (.html), or with every row (.json). Can be repeated.",
        ),
    ] = None,
    trace: TraceFile = None,
    options: Flags,
    scoring: Flags,
) -> None:
    """Score adapters and the base on examples: which is best, and which rows got worse."""
    from lorakit.evaluation.plan import make_plan
    from lorakit.evaluation.report import check_destination

    outputs = [writable(check_destination(path)) for path in output or []]
    refuse_same_file(
        {"--data": data, "--trace": trace, **{f"--output {path}": path for path in outputs}},
    )
    given = [*(sources or []), *options.pop("adapter", [])]
    model, arguments = engine_arguments(options)
    if not given and model is None:
        raise LorakitError(
            "Name a training folder or some adapters. To score only a base, give --model.",
        )
    with redirect_stdout(sys.stderr):  # a metric may print
        metrics = _metrics(metric or [])
    plan = make_plan(data, metrics, scoring | {"columns": _columns(column or [])})

    # Only now, so that a mistake does not wait for torch.
    from lorakit.engine.assembly import assemble
    from lorakit.evaluation.base_model import choose_base
    from lorakit.evaluation.run import evaluate as run
    from lorakit.evaluation.sources import Named

    engine_options = EngineOptions.parse(arguments)
    adapters = [Named(*parse_adapter(argument, arguments["adapter_dir"])) for argument in given]
    base, engine_options, adapters = choose_base(model, engine_options, adapters)

    with (
        closing(assemble(base, engine_options)) as core,
        recording(core, trace),
        redirect_stdout(sys.stderr),
    ):
        report = run(core, plan, adapters)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        console().print(report)
    for path in outputs:
        report.save(path)
        note(f"Saved {path}.")


def _columns(given: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for each in given:
        meaning, equals, name = each.partition("=")
        if not equals:
            raise LorakitError(
                f"--column takes MEANING=NAME, such as prompt=question, not {each!r}.",
            )
        meaning = meaning.strip()
        if columns.setdefault(meaning, name) != name:
            raise LorakitError(f"--column gives {meaning!r} twice. Keep one.")
    return columns


def _metrics(given: list[str]) -> dict[str, object]:
    metrics = {}
    for argument in dict.fromkeys(given):
        name, metric = _metric(argument)
        if name in metrics:
            raise LorakitError(f"Two metrics are named {name!r}. Rename one of the functions.")
        metrics[name] = metric
    return metrics


def _metric(given: str) -> tuple[str, object]:
    """Its name, and the function or the name of a built-in one."""
    place, colon, name = given.rpartition(":")
    if not colon:
        return given, given
    try:
        if place.endswith(".py"):
            return name, runpy.run_path(os.path.expanduser(place))[name]  # noqa: PTH111
        sys.path.append(str(Path.cwd()))  # which a command, unlike `python`, does not search
        return name, pkgutil.resolve_name(given)
    except Exception as error:  # the user's own code
        raise LorakitError(
            f"Cannot load --metric {given}: {type(error).__name__}: {first_line(error)}.",
        ) from None
