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
    stays_on_loopback: bool = False

    def __post_init__(self) -> None:
        _check.whole("replicas", self.replicas, 1)
        device = EngineOptions.parse(self.engine).device
        if device.startswith("cuda:"):
            raise OptionError(f'Ray chooses each replica\'s GPU, so device cannot be {device!r}. Give "cuda".')

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        engine = [option.name for option in fields(EngineOptions)]
        server = [option.name for option in fields(ServerOptions)]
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
        plan = self._with_device(resources)
        gpus = int(resources.get("GPU", 0))
        if plan.takes_gpus and plan.replicas > gpus:
            raise OptionError(
                f"Each replica takes a GPU, and this machine has {gpus}. Lower --replicas, or give --device cpu."
            )
        share = resources["CPU"] / plan.replicas
        # Ray takes a fraction only below 1. Rounded down, so that the shares fit the machine.
        cpus = int(share) if share >= 1 else int(share * 1000) / 1000
        return replace(plan, cpus=cpus, stays_on_loopback=True)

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
        is_undecided = self.engine.get("device", "auto") == "auto" and self.engine.get("backend") != "cpu"
        if is_undecided and resources.get("GPU"):
            return replace(self, engine=self.engine | {"device": "cuda"})
        return self


def require_ray() -> None:
    try:
        importlib.import_module("ray.serve")  # which Ray alone cannot import
        version = importlib.import_module("ray").__version__
        found = tuple(int(part) for part in version.split(".")[:2])
    except ImportError:
        found = ()
    if found < _OLDEST_RAY:
        oldest = ".".join(map(str, _OLDEST_RAY))
        raise OptionError(f"Replicas need Ray Serve {oldest} or later. Run `{install_command('ray')}`.")


def _absolute(source: Any) -> Any:
    if source in (None, "off", "ngram") or not os.path.lexists(source):
        return source
    return str(Path(source).absolute())
