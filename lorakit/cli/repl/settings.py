"""The sampling settings of a chat, as typed after /set and as read from a file."""

import json
import re
from contextlib import suppress
from dataclasses import asdict

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.settings import DEFAULT_MAX_TOKENS, Sampling
from lorakit.cli.repl.conversation import Settings

# A chat has nowhere to show log-probabilities.
DEFAULTS: Settings = {
    name: value for name, value in asdict(Sampling(int(DEFAULT_MAX_TOKENS))).items() if "logprobs" not in name
}

_ASSIGNMENT = re.compile(r"-*([^\s=]*)\s*=?\s*(.*)", re.DOTALL)
_TEXT_SETTINGS = ("stop", "cache_salt")

_check = Checker(RequestError)


def checked(settings: Settings) -> Settings:
    """The same settings, less those that are None."""
    _check.names("setting", settings, DEFAULTS)
    Sampling.parse(settings)
    return {name: value for name, value in settings.items() if value is not None}


def assign(settings: Settings, assignment: str) -> tuple[Settings, str]:
    """Apply NAME VALUE or NAME=VALUE. Also gives the name. With no value, nothing changes."""
    name, text = _ASSIGNMENT.findall(assignment)[0]
    name = name.replace("-", "_")
    _check.names("setting", [name], DEFAULTS)
    if not text:
        return settings, name
    return checked(settings | {name: _value(name, text)}), name


def describe(settings: Settings, name: str) -> str:
    value = json.dumps((DEFAULTS | settings)[name], ensure_ascii=False)
    suffix = "" if name in settings else " (default)"
    return f"{name} = {value}{suffix}"


def _value(name: str, text: str) -> object:
    if text == "default":
        return None
    if name in _TEXT_SETTINGS and not text.startswith(('"', "[")):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    with suppress(ValueError):
        return float(text)  # JSON refuses .5
    return text
