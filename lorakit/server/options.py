"""The options of a server. They need no engine, so a mistake is reported before a model loads."""

import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lorakit.base.checks import Checker, as_path
from lorakit.base.declaration import Settings, ValueType, setting
from lorakit.base.errors import OptionError, install_command
from lorakit.base.settings import Sampling
from lorakit.base.value_types import BOOLEAN, number, whole

_LONGEST_NAME = 255
_HOST = r"(?:[\w.-]+|\[[0-9a-f:]+\])"
_PORT = r"(?::\d{1,5})?"


def _one_or_more(parse_one: Callable[[Checker, str, Any], object], annotation: str = "str") -> ValueType:
    def parse(check: Checker, name: str, value: object) -> tuple[object, ...]:
        values = value if isinstance(value, list | tuple | set) else [value]
        return tuple(parse_one(check, name, each) for each in values)

    return ValueType(parse, f"{annotation} | Collection[{annotation}]", in_flag=list[str])


def _addresses(pattern: str, expected: str) -> ValueType:
    def parse_one(check: Checker, name: str, value: object) -> str:
        address = check.text(name, value).lower().removesuffix("/")
        if not re.fullmatch(pattern, address):
            raise check.refuse(name, expected, value)
        return address

    return _one_or_more(parse_one)


def _parse_key(check: Checker, name: str, value: object) -> str:
    # The message must not quote it.
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise OptionError(f"{name} must be printable ASCII without spaces, and cannot be empty.")
    return value


def _parse_model_name(check: Checker, name: str, value: object) -> str:
    text = check.text(name, value)
    if not text.strip() or not text.isprintable() or len(text) > _LONGEST_NAME:
        raise check.refuse(name, f"printable text of 1 to {_LONGEST_NAME} characters", value)
    return text


def _parse_folder(check: Checker, name: str, value: Any) -> Path:
    is_path = isinstance(value, str | os.PathLike) and value != ""
    if not is_path or not os.path.isdir(as_path(value)):  # noqa: PTH112, since Path's raises for a long name
        raise check.refuse(name, "a folder that exists", value)
    return as_path(value).absolute()


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # a bracket that is not closed, or a port that is no number
        return False


def _parse_collector(check: Checker, name: str, value: object) -> str:
    url = check.text(name, value)
    if not _is_web_address(url):
        raise check.refuse(name, "the URL of an OTLP/HTTP collector, such as http://127.0.0.1:4318", value)
    try:
        importlib.import_module("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        raise OptionError(f"{name} needs OpenTelemetry. Run `{install_command('otel')}`.") from None
    return url


@dataclass(frozen=True)
class ServerOptions(Settings):
    error = OptionError
    noun = "server option"

    served_model_name: tuple[str, ...] = setting(
        (),
        _one_or_more(_parse_model_name),
        "A name under which clients can ask for the model. Replies and lists show the first in place of its id.",
    )
    logprobs_mode: str = setting(
        Sampling.logprobs_mode,
        Sampling.declared()["logprobs_mode"].value_type,
        "The logprobs_mode of requests that give none. Trainers need processed_logprobs.",
    )
    api_key: tuple[str, ...] = setting(
        (),
        _one_or_more(_parse_key),
        "A key that clients must send. Each key has its own part of the prefix cache.",
        secret=True,
    )
    admin_key: tuple[str, ...] = setting(
        (),
        _one_or_more(_parse_key),
        "A key for loading and unloading adapters, and for /pause and /trace.",
        secret=True,
    )
    allow_host: tuple[str, ...] = setting(
        (),
        _addresses(_HOST, "a host name without a port, such as llm.example.com"),
        "A name under which the server is reached, as through a proxy.",
    )
    allow_origin: tuple[str, ...] = setting(
        (),
        _addresses(rf"[a-z-]+://{_HOST}{_PORT}", "such as http://localhost:3000"),
        "A web origin whose pages may call the server.",
    )
    allow_image_host: tuple[str, ...] = setting(
        (),
        _addresses(_HOST + _PORT, "HOST or HOST:PORT, such as images.example.com"),
        "A HOST or HOST:PORT from which image URLs may be fetched.",
    )
    allow_folder: tuple[Path, ...] = setting(
        (),
        _one_or_more(_parse_folder, "str | PathLike[str]"),
        "A folder from which admins may load adapters, beside the adapter folder.",
    )
    allow_hub: bool = setting(
        False,
        BOOLEAN,
        "Let requests load adapters from the hub.",
    )
    max_concurrent_requests: int = setting(
        512,
        whole(1),
        "How many answers may run or wait at once. A request beyond that gets status 429.",
    )
    drain_seconds: float = setting(
        25.0,  # Kubernetes kills a process 30 seconds after its SIGTERM
        number(0, 86_400),
        "How long answers get to finish once the server is told to stop.",
    )
    otlp_endpoint: str | None = setting(
        None,
        ValueType(_parse_collector, "str"),
        "Send OpenTelemetry spans to the OTLP/HTTP collector at this URL.",
    )
    trace_text: bool = setting(
        False,
        BOOLEAN,
        "Keep prompts and answers in the trace.",
    )
