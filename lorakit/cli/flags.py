"""The flags that commands share, declared once."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from lorakit.base.errors import RequestError, first_line
from lorakit.base.options import BACKENDS, DTYPES
from lorakit.base.settings import DEFAULT_MAX_TOKENS, Sampling

Command: TypeAlias = Callable[..., None]
Flags: TypeAlias = dict[str, Any]

_ENGINE: dict[str, tuple[Any, str]] = {
    "model": (str, "Hub id or folder. Default: the base that the adapters name, or SmolLM2-135M-Instruct."),
    "adapter": (list[str], "NAME=SOURCE or SOURCE: a folder, a hub id, or a name in --adapter-dir. Repeats."),
    "adapter_dir": (str, "Serve its subfolders by name. Default: ./adapters, or else the bundled adapters."),
    "adapter_memory": (str, "Bound on resident adapters, such as 512MiB. The least recently used go first."),
    "watch": (bool, "Replace a loaded adapter when its files are saved again."),
    "allow_unknown_fields": (bool, "Load adapters whose config has settings that lorakit does not know."),
    "revision": (str, "The model's branch, tag or commit on the hub."),
    "device": (str, "auto, or a torch device."),
    "dtype": (str, f"{', '.join(DTYPES)}. auto follows the model's files."),
    "backend": (str, f"{', '.join(BACKENDS)}."),
    "threads": (int, "CPU threads. Default: the cores that this process may use."),
    "quantize": (str, "int8 holds the base in 8 bits, on a CPU. It changes answers slightly. Off by default."),
    "prefix_caching": (bool, "Reuse the K/V of prompts that start alike. On by default."),
    "kv_cache_tokens": (int, "Size of the K/V pool. Default: up to a quarter of the free memory."),
    "max_batch_tokens": (int, "The most tokens that one step computes. Default: 256, or 2048 on CUDA."),
    "max_model_len": (int, "The most tokens in a prompt and its answer. Default: the model's context."),
    "image_cache_memory": (str, "Bound on encoded images that are kept for reuse. Default: 256MiB."),
    "max_image_tiles": (int, "The most tiles for one image. Fewer are faster and see less. Default: the model's."),
    "speculative": (str, "off, ngram (the default), or a draft model. It never changes an answer."),
    "speculative_tokens": (int, "Fix the length of drafts. Default: whatever is measured to pay."),
    "draft_adapter": (list[str], "NAME=SOURCE: an adapter of the draft model, to guess for the adapter NAME. Repeats."),
}
_SAMPLING: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, f"The most new tokens. Default: {DEFAULT_MAX_TOKENS}."),
    "temperature": (float, "0, the default, is greedy."),
    "top_p": (float, "Keep the likeliest tokens that add up to this probability."),
    "top_k": (int, "Keep this many of the likeliest tokens."),
    "min_p": (float, "Drop tokens below this share of the likeliest one's probability."),
    "seed": (int, "Make sampling repeatable."),
    "stop": (list[str], "End the answer before this text. Repeats."),
    "ignore_eos": (bool, "Go on past end tokens."),
    "repetition_penalty": (float, "Above 1, discourages tokens of the prompt and the answer."),
    "presence_penalty": (float, "Subtracted from the score of each token that the answer has."),
    "frequency_penalty": (float, "The same, for each time that the answer has it."),
    "logit_bias": (str, "A JSON object from token ids to the amounts to add to their scores."),
    "json_schema": (str, "Answer in JSON that fits this schema: a JSON object, or a file that holds one."),
    "cache_salt": (str, "Share cached prefixes only with requests that have this salt."),
}
_SCORING: dict[str, tuple[Any, str]] = {
    "logprobs": (bool, "Add each new token's log-probability."),
    "prompt_logprobs": (bool, "Add each prompt token's log-probability."),
    "top_logprobs": (int, "Add this many of the likeliest tokens at each position."),
}


def flag_group(
    argument: str, panel: str, table: dict[str, tuple[Any, str]], with_variables: bool = False
) -> Callable[[Command], Command]:
    """A decorator that gives a command these flags, and passes it those that are set as one dict."""

    def parameter(name: str, kind: Any, text: str) -> inspect.Parameter:
        variable = f"LORAKIT_{name.upper()}" if with_variables else None
        option = typer.Option(help=text, envvar=variable, rich_help_panel=panel, show_default=False)
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            group = {name: value for name in table if (value := values.pop(name)) is not None}
            command(**values, **{argument: group})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != argument]
        parameters = own + [parameter(name, *entry) for name, entry in table.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


engine_flags = flag_group("options", "Engine", _ENGINE, with_variables=True)
sampling_flags = flag_group("sampling", "Sampling", _SAMPLING)
scoring_flags = flag_group("scoring", "Log-probabilities (these make the output JSON)", _SCORING)


def sampling_settings(flags: Flags) -> dict[str, Any]:
    """Checked at once, so that a mistyped flag does not wait for the model."""
    settings = {"max_tokens": DEFAULT_MAX_TOKENS} | flags
    if "logit_bias" in flags:
        try:
            settings["logit_bias"] = json.loads(flags["logit_bias"])
        except ValueError:
            raise RequestError("""--logit-bias must be a JSON object, such as '{"504": -100}'.""") from None
    if "json_schema" in flags:
        settings["json_schema"] = _read_schema(flags["json_schema"])
    Sampling.parse(settings)
    return settings


def _read_schema(given: str) -> object:
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"--json-schema takes a JSON object, or a file of one: {first_line(error)}.") from None
