"""The flags that commands share. They come from the declarations of the settings."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, get_origin

import typer

from lorakit.base.declaration import Setting
from lorakit.base.errors import RequestError, first_line
from lorakit.base.options import EngineOptions
from lorakit.base.settings import CHAT_SETTINGS, DEFAULT_MAX_TOKENS, ChatInputs, Inputs, Sampling

Command: TypeAlias = Callable[..., None]
Flags: TypeAlias = dict[str, Any]


class Flag(NamedTuple):
    type: Any
    help: str


def flag_name(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def flag_of(setting: Setting, hint: str = "") -> Flag:
    flag_type = setting.value_type.in_flag
    if get_origin(flag_type) is list:
        hint = "Can be repeated."
    return Flag(flag_type, f"{setting.help} {hint}".strip())


def _engine_flags() -> dict[str, Flag]:
    options = EngineOptions.declared()
    flags = {
        "model": Flag(str, "A hub id or a folder. Default: the base that the adapters name, or SmolLM2-135M-Instruct."),
        "adapter": Flag(
            list[str],
            "An adapter to load, as NAME=SOURCE or SOURCE. A source is a folder, a hub id, or a name in "
            "--adapter-dir. Can be repeated.",
        ),
        **{name: flag_of(option) for name, option in options.items()},
        "adapter_dir": flag_of(replace(options["adapter_dir"], default="./adapters, or else the bundled adapters")),
        "chat_template_kwargs": flag_of(options["chat_template_kwargs"], "Give them as a JSON object."),
        "draft_adapter": Flag(
            list[str], "NAME=SOURCE: an adapter of the draft model, to guess for the adapter NAME. Can be repeated."
        ),
    }
    # These dicts are given an entry at a time, by --adapter and --draft-adapter.
    del flags["adapters"], flags["draft_adapters"]
    return flags


def _sampling_flags() -> dict[str, Flag]:
    settings = Sampling.declared()
    return {
        **{name: flag_of(setting) for name, setting in settings.items() if "logprobs" not in name},
        "max_tokens": flag_of(replace(settings["max_tokens"], default=str(DEFAULT_MAX_TOKENS))),
        "logit_bias": flag_of(settings["logit_bias"], "Give it as a JSON object."),
        "json_schema": flag_of(settings["json_schema"], "Give it as a JSON object, or as a file that holds one."),
    }


def _scoring_flags() -> dict[str, Flag]:
    return {name: flag_of(setting) for name, setting in Sampling.declared().items() if "logprobs" in name}


def _answer_flags() -> dict[str, Flag]:
    flags = {name: flag_of(CHAT_SETTINGS[name]) for name in ("continue_final_message", "add_generation_prompt")}
    return {"n": Flag(int, "Give so many answers to each prompt. Answer i has seed + i."), **flags}


def flag_group(
    argument: str, panel: str, flags: Mapping[str, Flag], with_variables: bool = False
) -> Callable[[Command], Command]:
    """A decorator that gives a command these flags, and passes it those that are set as one dict."""

    def parameter(name: str, flag: Flag) -> inspect.Parameter:
        variable = f"LORAKIT_{name.upper()}" if with_variables else None
        option = typer.Option(help=flag.help, envvar=variable, rich_help_panel=panel, show_default=False)
        flag_type: Any = flag.type
        annotation = Annotated[flag_type | None, option]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            group = {name: values.pop(name) for name in flags}
            given = {name: value for name, value in group.items() if value is not None}
            command(**values, **{argument: given})

        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != argument]
        parameters += [parameter(name, flag) for name, flag in flags.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


engine_flags = flag_group("options", "Engine", _engine_flags(), with_variables=True)
sampling_flags = flag_group("sampling", "Sampling", _sampling_flags())
answer_flags = flag_group("answers", "Sampling", _answer_flags())
scoring_flags = flag_group("scoring", "Log-probabilities (these make the output JSON)", _scoring_flags())


def sampling_settings(flags: Flags) -> dict[str, Any]:
    """Checked at once, so that a mistyped flag does not wait for the model."""
    settings = {"max_tokens": DEFAULT_MAX_TOKENS} | flags
    if "logit_bias" in flags:
        try:
            settings["logit_bias"] = json.loads(flags["logit_bias"])
        except (ValueError, RecursionError):
            raise RequestError("""--logit-bias must be a JSON object, such as '{"504": -100}'.""") from None
    if "json_schema" in flags:
        settings["json_schema"] = _read_schema(flags["json_schema"])
    if "choice" in flags:
        settings["choice"] = _read_choices(flags["choice"])
    for group in (Sampling, Inputs, ChatInputs):
        group.pick(settings)
    return settings


def _read_choices(given: list[str]) -> list[str]:
    """The flag is repeated, or has one JSON list. Nobody constrains an answer to a single string."""
    if len(given) == 1:
        with suppress(ValueError, RecursionError):
            listed = json.loads(given[0])
            if isinstance(listed, list):
                return listed
    return given


def _read_schema(given: str) -> object:
    is_inline = given.lstrip().startswith("{")
    try:
        return json.loads(given if is_inline else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"--json-schema takes a JSON object, or a file of one: {first_line(error)}.") from None
