"""What programs may rely on. A name can be added to public_names.txt, and once released can never leave it.

`python tests/test_public_names.py` prints the present list.
"""

import inspect
import json
import tempfile
import urllib.request
from dataclasses import fields
from pathlib import Path

import tiny
import typer

import lorakit
from lorakit.cli.main import app
from lorakit.config import EngineOptions
from lorakit.events import EVENT_TYPES
from lorakit.request import Sampling
from lorakit.server.options import ServerOptions


def python_names():
    for name in lorakit.__all__:
        yield f"python {name}"
    for kind in (lorakit.Engine, lorakit.Trace, lorakit.Completion):
        for name, member in vars(kind).items():
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                yield f"python {kind.__name__}.{name}({', '.join(list(inspect.signature(member).parameters)[1:])})"
            elif isinstance(member, property | classmethod) and not name.startswith("_"):
                yield f"python {kind.__name__}.{name}"
    records = {"option": EngineOptions, "setting": Sampling, "server option": ServerOptions}
    records |= {"Completion": lorakit.Completion, "Delta": lorakit.Delta}
    for label, record in (records | {f"event {kind}": event for kind, event in EVENT_TYPES.items()}).items():
        yield f"{label}: {' '.join(field.name for field in fields(record))}"


def flags(command, path):
    yield f"{path}: {' '.join(sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts)))}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def present_names(model):
    with lorakit.Engine(model, device="cpu") as engine:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        paths = json.load(opener.open(f"{engine.serve(port=0).url}/openapi.json"))["paths"]
        routes = [f"route {method.upper()} {path}" for path, methods in paths.items() for method in methods]
        stats = f"stats: {' '.join(engine.stats())}"
    return sorted([*python_names(), *flags(typer.main.get_command(app), "lorakit"), *routes, stats])


def test_the_public_names_are_those_on_record(model):
    assert present_names(model) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*present_names(tiny.make_model(Path(folder))), sep="\n")
