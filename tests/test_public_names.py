"""What programs may rely on. A name can be added to public_names.txt, and once released can never leave it.

`python tests/test_public_names.py` prints the present list.
"""

import inspect
import json
import re
import tempfile
import urllib.request
from dataclasses import MISSING, fields
from pathlib import Path

import pytest
import tiny
import typer

import lorakit
from lorakit.base.events import EVENT_TYPES
from lorakit.base.options import EngineOptions
from lorakit.base.settings import CHAT_SETTINGS, Sampling
from lorakit.cli.main import app
from lorakit.server.options import ServerOptions


def signature(function):
    """With defaults, and with the marks for what is keyword-only. Settings and options have lines of their own."""
    declared = {*CHAT_SETTINGS, *EngineOptions.declared(), *ServerOptions.declared()}
    parameters = inspect.signature(function).parameters.values()
    if len(parameters) > 10:
        parameters = [each for each in parameters if each.kind != each.KEYWORD_ONLY or each.name not in declared]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def members(label, value):
    """Of a live object, so that what its constructor sets counts too."""
    attributes = []
    for name in dir(value):
        if name.startswith("_") or (isinstance(value, list) and hasattr(list, name)):
            continue
        if inspect.isroutine(member := getattr(value, name)):
            yield f"python {label}.{name}{signature(member)}"
        else:
            attributes.append(name)
    protocols = [f"__{name}__" for name in ("iter", "aiter", "await", "enter", "aenter", "call", "len")]
    yield " ".join([f"python {label}:", *attributes, *(name for name in protocols if name in dir(value))])


def python_names(engine, server):
    yield f"python lorakit: {' '.join(name for name in dir(lorakit) if not name.startswith('_'))}"
    for made_by_users in (lorakit.Engine, lorakit.Request):
        yield f"python {made_by_users.__name__}{signature(made_by_users)}"
    for name in lorakit.training.__all__:
        yield f"python training.{name}{signature(getattr(lorakit.training, name))}"
    with (
        engine.trace() as trace,
        engine.on("finish", id) as hook,
        engine.chat("Hi", max_tokens=1, stream=True) as stream,
    ):
        (delta,) = stream
    values = {
        "Engine": engine,
        "Request": lorakit.Request("Hi"),
        "Completion": delta.completion,
        "Delta": delta,
        "Trace": trace,
        "hook": hook,
        "stream": stream,
        "async stream": engine.achat("Hi", stream=True),
        "comparison": engine.compare("Hi", [None], max_tokens=1),
        "Report": engine.evaluate([{"text": "Hi"}]),
        "server": server,
    }
    for label, value in values.items():
        yield from members(label, value)


def records(engine):
    for label, record in {"option": EngineOptions, "sampling": Sampling, "server option": ServerOptions}.items():
        named = (each.name if each.default is MISSING else f"{each.name}={each.default!r}" for each in fields(record))
        yield f"{label}: {' '.join(named)}"
    yield f"setting: {' '.join(CHAT_SETTINGS)}"
    yield f"stats: {' '.join(engine.stats())}"
    for kind, event in EVENT_TYPES.items():
        yield f"event {kind}: {' '.join(field.name for field in fields(event))}"


def commands(command, path):
    yield path, command.params
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def flags():
    everything = dict(commands(typer.main.get_command(app), "lorakit"))
    for path, parameters in everything.items():
        yield f"{path}: {' '.join(sorted(flag for each in parameters for flag in (*each.opts, *each.secondary_opts)))}"
    variables = {each.envvar for parameters in everything.values() for each in parameters if each.envvar}
    yield f"variables: {' '.join(sorted(variables))}"


def fetch(server, route):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url + route) as reply:
        return reply.read().decode()


def routes(server):
    for path, methods in json.loads(fetch(server, "/openapi.json"))["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    metrics = re.findall(r"^# TYPE ((?:lorakit_|vllm:)\w+)(?<!_created) ", fetch(server, "/metrics"), re.MULTILINE)
    yield f"metrics: {' '.join(sorted(metrics))}"


def present_names(model):
    with lorakit.Engine(model, device="cpu") as engine, engine.serve(port=0) as server:
        return sorted([*python_names(engine, server), *records(engine), *flags(), *routes(server)])


def test_the_public_names_are_those_on_record(model):
    assert present_names(model) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_every_export_can_be_imported():
    assert all(inspect.isclass(getattr(lorakit, name)) for name in set(lorakit.__all__) - {"EXAMPLE_ADAPTERS"})
    assert (lorakit.EXAMPLE_ADAPTERS / "sql" / "adapter_config.json").is_file()


@pytest.mark.parametrize(
    "change",
    [
        {"size": 1},
        {"size": property(lambda self: 1)},
        {"open": staticmethod(lambda: None)},
        {"run": lambda self, count=1: None},
        {"run": lambda self, *, count=2: None},
        {"run": lambda self, *, number=1: None},
        {"__init__": lambda self: setattr(self, "size", 1)},
        {"__enter__": lambda self: self},
    ],
)
def test_each_kind_of_change_would_show(change):
    before = {"run": lambda self, *, count=1: None}
    assert list(members("It", type("It", (), before)())) != list(members("It", type("It", (), before | change)()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*present_names(tiny.make_model(Path(folder))), sep="\n")
