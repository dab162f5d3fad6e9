"""What to deploy. It needs no Ray, so a mistake is reported before Ray starts."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from lorakit.checks import Checker
from lorakit.config import EngineOptions
from lorakit.errors import OptionError
from lorakit.server.options import ServerOptions

_check = Checker(OptionError)


@dataclass(frozen=True)
class Plan:
    replicas: int
    model: str | None
    engine: dict[str, Any]  # its options
    server: ServerOptions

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


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise OptionError("Replicas need Ray Serve. Run `pip install 'lorakit[ray]'`.")
