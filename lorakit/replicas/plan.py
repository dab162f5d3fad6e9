"""What to deploy. It needs no Ray, so a mistake is reported before Ray starts."""

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError, install_command
from lorakit.base.options import EngineOptions
from lorakit.server.options import ServerOptions

_OLDEST_RAY = (2, 61)

_check = Checker(OptionError)


@dataclass(frozen=True)
class Plan:
    replicas: int
    model: str | None
    engine: dict[str, Any]  # its options
    server: ServerOptions
    cpus: float | None = None  # that Ray sets aside for each replica. By default, one for each thread

    def __post_init__(self) -> None:
        _check.whole("replicas", self.replicas, 1)
        if (device := EngineOptions.parse(self.engine).device).startswith("cuda:"):
            raise OptionError(f'Ray chooses each replica\'s GPU, so device cannot be {device!r}. Give "cuda".')

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        engine, server = ([each.name for each in fields(kind)] for kind in (EngineOptions, ServerOptions))
        _check.names("argument", arguments, ["replicas", "model", *engine, *server])
        return cls(
            arguments.get("replicas", 1),
            arguments.get("model"),
            {name: arguments[name] for name in engine if name in arguments},
            ServerOptions.parse({name: arguments.get(name) for name in server}),
        )

    @property
    def takes_gpus(self) -> bool:
        return "cuda" in (self.engine.get("device"), self.engine.get("backend"))

    def on_this_machine(self, resources: Mapping[str, float]) -> Self:
        """Unlike a cluster it cannot grow, and Serve would wait for ever for what it lacks."""
        plan, gpus = self._with_device(resources), int(resources.get("GPU", 0))
        if plan.takes_gpus and plan.replicas > gpus:
            raise OptionError(
                f"Each replica takes a GPU, and this machine has {gpus}. Lower --replicas, or give --device cpu."
            )
        share = resources["CPU"] / plan.replicas
        return replace(plan, cpus=int(share) or int(share * 1000) / 1000)

    def on_a_cluster(self, resources: Mapping[str, float]) -> Self:
        """Its replicas have another working folder, and would look for runs/sql on the hub."""
        plan = self._with_device(resources)
        engine = dict(plan.engine)
        for name in engine.keys() & {"adapters", "draft_adapters"}:
            engine[name] = {adapter: _absolute(source) for adapter, source in engine[name].items()}
        for name in engine.keys() & {"adapter_dir", "speculative"}:
            engine[name] = _absolute(engine[name])
        return replace(plan, model=_absolute(plan.model), engine=engine)

    def _with_device(self, resources: Mapping[str, float]) -> Self:
        """A replica sees only the GPU that was asked for."""
        is_open = self.engine.get("device", "auto") == "auto" and self.engine.get("backend") != "cpu"
        return replace(self, engine=self.engine | {"device": "cuda"}) if is_open and resources.get("GPU") else self


def require_ray() -> None:
    try:
        importlib.import_module("ray.serve")  # which Ray alone cannot import
        found = tuple(map(int, importlib.import_module("ray").__version__.split(".")[:2]))
    except ImportError:
        found = ()
    if found < _OLDEST_RAY:
        oldest = ".".join(map(str, _OLDEST_RAY))
        raise OptionError(f"Replicas need Ray Serve {oldest} or later. Run `{install_command('ray')}`.")


def _absolute(source: Any) -> Any:
    return str(Path(source).absolute()) if source not in (None, "off", "ngram") and os.path.lexists(source) else source
