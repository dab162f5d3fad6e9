"""The settings of a chat, as typed after /set and as read from a file."""

import json
import re
from contextlib import suppress
from dataclasses import asdict

from lorakit.base.settings import DEFAULT_MAX_TOKENS, ChatInputs, Inputs, Sampling, check_setting_names
from lorakit.cli.repl.conversation import Settings

_NAMES = [
    *(name for name in Sampling.declared() if "logprobs" not in name),  # a chat has nowhere to show those
    "n",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
]
_ALL_DEFAULTS = asdict(Sampling(int(DEFAULT_MAX_TOKENS))) | asdict(Inputs()) | asdict(ChatInputs())
DEFAULTS: Settings = {name: _ALL_DEFAULTS[name] for name in _NAMES}

_ASSIGNMENT = re.compile(r"-*([^\s=]*)\s*=?\s*(.*)", re.DOTALL)
# Their values are text as typed, unless they start with one of these and so are JSON.
_JSON_STARTS = {"stop": ('"', "["), "cache_salt": ('"', "["), "regex": ('"',)}


def checked(settings: Settings) -> Settings:
    """The same settings, less those that are None."""
    check_setting_names(settings, DEFAULTS)
    chosen = {name: value for name, value in settings.items() if value is not None}
    sampling_of(chosen)
    Inputs.pick(chosen)
    variables = ChatInputs.pick(chosen).chat_template_kwargs
    if "chat_template_kwargs" in chosen:  # which a flag gives as text
        chosen["chat_template_kwargs"] = variables
    return chosen


def sampling_of(settings: Settings) -> Sampling:
    return Sampling.pick({"max_tokens": DEFAULT_MAX_TOKENS} | settings)


def assign(settings: Settings, assignment: str) -> tuple[Settings, str]:
    """Apply NAME VALUE or NAME=VALUE. Also gives the name. With no value, nothing changes."""
    name, text = _ASSIGNMENT.findall(assignment)[0]
    name = name.replace("-", "_")
    check_setting_names([name], DEFAULTS)
    if not text:
        return settings, name
    return checked(settings | {name: _value(name, text)}), name


def of_answer(settings: Settings, index: int) -> Settings:
    """The settings of one of the `n` answers to a question."""
    own = {name: value for name, value in settings.items() if name != "n"}
    if "seed" in own:
        own["seed"] = (own["seed"] + index) % 2**64
    return own


def describe(settings: Settings, name: str) -> str:
    value = json.dumps((DEFAULTS | settings)[name], ensure_ascii=False)
    suffix = "" if name in settings else " (default)"
    return f"{name} = {value}{suffix}"


def _value(name: str, text: str) -> object:
    if text == "default":
        return None
    if name in _JSON_STARTS and not text.startswith(_JSON_STARTS[name]):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    with suppress(ValueError):
        return float(text)  # JSON refuses .5
    return text
