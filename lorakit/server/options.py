"""The options of a server. They need no engine, so a mistake is reported before a model loads."""

import importlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError, install_command

_NAME = r"(?:[\w.-]+|\[[0-9a-f:]+\])"
_PORT = r"(?::\d{1,5})?"

_check = Checker(OptionError)


@dataclass(frozen=True)
class ServerOptions:
    api_key: tuple[str, ...] = field(default=(), repr=False)
    admin_key: tuple[str, ...] = field(default=(), repr=False)
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    allow_image_host: tuple[str, ...] = ()
    allow_folder: tuple[Path, ...] = ()
    allow_hub: bool = False
    max_concurrent_requests: int = 512
    # Kubernetes kills a process 30 seconds after its SIGTERM.
    drain_seconds: float = 25.0
    otlp_endpoint: str | None = None
    trace_text: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        _check.names("server option", options, [option.name for option in fields(cls)])
        return cls(**{name: _parse(name, value) for name, value in options.items() if value is not None})


def _parse(name: str, value: Any) -> Any:
    match name:
        case "api_key" | "admin_key":
            return _each(name, value, _key)
        case "allow_host":
            return _each(name, value, _matching(_NAME, "a host name without a port, such as llm.example.com"))
        case "allow_image_host":
            return _each(name, value, _matching(_NAME + _PORT, "HOST or HOST:PORT, such as images.example.com"))
        case "allow_origin":
            return _each(name, value, _matching(rf"[a-z-]+://{_NAME}{_PORT}", "such as http://localhost:3000"))
        case "allow_folder":
            return _each(name, value, _folder)
        case "max_concurrent_requests":
            return _check.whole(name, value, 1)
        case "drain_seconds":
            return _check.number(name, value, 0, 86_400)
        case "otlp_endpoint":
            return _collector(name, value)
    return _check.flag(name, value)


def _each(name: str, value: object, parse: Callable[[str, Any], object]) -> tuple[object, ...]:
    return tuple(parse(name, item) for item in (value if isinstance(value, list | tuple | set) else [value]))


def _key(name: str, value: object) -> str:
    # The message must not quote it.
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise OptionError(f"{name} must be printable ASCII without spaces, and cannot be empty.")
    return value


def _matching(pattern: str, expected: str) -> Callable[[str, object], str]:
    def parse(name: str, value: object) -> str:
        text = _check.text(name, value).lower().removesuffix("/")
        if not re.fullmatch(pattern, text):
            raise _check.refuse(name, expected, value)
        return text

    return parse


def _folder(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not value or not os.path.isdir(os.path.expanduser(value)):  # noqa: PTH111, PTH112
        raise _check.refuse(name, "a folder that exists", value)
    return Path(value).expanduser().absolute()


def _collector(name: str, value: object) -> str:
    url = _check.text(name, value)
    if not re.match(r"https?://[^/]", url):
        raise _check.refuse(name, "the URL of an OTLP/HTTP collector, such as http://127.0.0.1:4318", value)
    try:
        importlib.import_module("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        raise OptionError(f"{name} needs OpenTelemetry. Run `{install_command('otel')}`.") from None
    return url
