"""Runs an adapter in lorakit and in PEFT on the same tokens, and compares what they give."""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import AdapterError, LorakitError, ModelError, OptionError
from lorakit.base.hub import ModelIdentity, Repository, is_path
from lorakit.base.options import EngineOptions
from lorakit.cli.adapters.generation_verification import GenerationProbe
from lorakit.cli.adapters.probe_image import TILES
from lorakit.cli.adapters.task_verification import TaskProbe
from lorakit.engine.assembly import assemble
from lorakit.engine.core import EngineCore
from lorakit.engine.model_choice import implied_quantize
from lorakit.lora import quantization
from lorakit.lora.config import AdapterConfig
from lorakit.lora.source import AdapterSource
from lorakit.lora.wrong_base import WrongBaseWarning, describe_wrong_base
from lorakit.models.config import read_config
from lorakit.models.formats import choose_format, full_model_of

# A tuned model is so sure of its own answers that a wrong scale hides there. It shows on unfamiliar text.
_PROMPTS = [
    "The harbour froze in January, so 214 crates of lemons went north by rail, and arrived a week late.",
    "def mean(values):\n    return sum(values) / len(values)\n\nWhat does this do for an empty list?",
]
# Well above what two honest float32 runs differ by.
_LEAST_EFFECT = 1e-3
_ADAPTER = "adapter"


def compare_with_peft(
    source: AdapterSource,
    model: str | None,
    prompts: list[str] | None,
    tolerance: float,
    allow_unknown_fields: bool,
    quantize: str | None,
    full_model: str | None = None,
) -> dict[str, Any]:
    config = source.config(allow_unknown_fields)
    # A slip is refused before the long part.
    EngineOptions.parse({"quantize": quantize})
    for prompt in prompts or ():
        Checker(OptionError).text("--prompt", prompt)
    is_implied = model is None
    model, revision = _choose_base(source, config, model)
    if is_implied and quantize is None:
        quantize = implied_quantize([config], model, revision)
    repository = Repository(model, ModelError, revision)
    is_quantized = choose_format(repository, read_config(repository), quantize) is not None
    if full_model and not is_quantized:
        raise OptionError("--full-model is for a quantised base, and this one is full.")
    open_core = partial(
        _open_core,
        adapters={_ADAPTER: source.weights_path},
        dtype="float32",
        max_image_tiles=TILES,
        allow_unknown_fields=allow_unknown_fields,
    )
    served = replace(ModelIdentity.of(model, revision), quantize=quantize if is_quantized else None)
    # Each engine is closed before the next model loads, so that only one float32 copy is in memory.
    with open_core(model, revision=revision, quantize=served.quantize) as core:
        quantized_as = core.model.quantization
        backend = core.stats()["backend"]
        task = core.capabilities(_ADAPTER).main_task
        make_probe = GenerationProbe if task == "generate" else TaskProbe
        probe = make_probe(core, _ADAPTER, prompts or _PROMPTS, config)
    ours = probe.outputs
    base, theirs = probe.in_peft(source, served, allow_unknown_fields)

    is_scored = ~ours.isnan()  # Mllama's image token has no score
    difference = float((ours - theirs)[is_scored].abs().max())
    distances = (ours - base)[is_scored].nan_to_num(0.0).abs()
    matches = difference <= tolerance
    has_effect = float(distances.max()) > _LEAST_EFFECT
    wrong_base = describe_wrong_base(config, served)
    report: dict[str, Any] = {
        "ok": matches and has_effect,
        "verdict": _verdict(matches, has_effect, has_head=task == "classify"),
        "warnings": [f"{wrong_base} PEFT ran on the same base, so a match does not help."] if wrong_base else [],
        "largest_difference": difference,
        "distance_from_base": float(distances.max()),
        "tolerance": tolerance,
        "compared": len(distances),
        "quantization": quantized_as,
        "model": model,
        "backend": backend,
        "task": task,
    }

    # The other side of the rounding: int8 beside a full base, or the full base beside a quantised one.
    other: closing[EngineCore] | None
    if quantize == "int8":
        other = open_core(model, revision=revision, quantize=quantize)
    elif quantized_as:
        full_model = full_model or _find_full_model(config, served)
        other = _open_full_model(open_core, full_model, served, report)
    else:
        other = None
    if other is None:
        return report
    with other as core:
        rounded, agreement = probe.run_again(core)
    changes = (ours - rounded).abs()
    report["quantized"] = {
        "kind": quantized_as or quantize,
        "full_model": full_model if quantized_as else model,
        "largest_difference": float(changes.nan_to_num(0.0).max()),
        "mean_difference": float(changes.nanmean()),
        "mean_distance_from_base": float(distances.mean()),
        **agreement,
    }
    return report


def _find_full_model(config: AdapterConfig, served: ModelIdentity) -> str | None:
    if not quantization.name_of_files(served):
        return served.name  # which was quantised as it loaded
    if config.base_name and not quantization.name_of_files(ModelIdentity.of(config.base_name)):
        return config.base_name
    return full_model_of(Repository(served.name, ModelError, served.revision))


def _open_full_model(
    open_core: Callable[..., closing[EngineCore]],
    name: str | None,
    served: ModelIdentity,
    report: dict[str, Any],
) -> closing[EngineCore] | None:
    """The verdict does not depend on it, so a failure is only one of the report's warnings."""
    problem = "nothing says which model that is."
    if name is not None:
        try:
            return open_core(name, revision=served.revision if name == served.name else None)
        except LorakitError as error:
            problem = str(error)
    report["warnings"].append(f"The full base was not compared: {problem} Give it with --full-model.")
    return None


def _choose_base(source: AdapterSource, config: AdapterConfig, model: str | None) -> tuple[str, str | None]:
    """The model and its revision."""
    if model:
        return model, None
    if not config.base_name:
        raise AdapterError(source.label, " names no base model. Give one with --model.")
    return config.base_name, None if is_path(config.base_name) else config.base_revision


def _open_core(model: str, **options: Any) -> closing[EngineCore]:
    with warnings.catch_warnings(action="ignore", category=WrongBaseWarning):  # the report says it
        return closing(assemble(model, EngineOptions.parse(options)))


def _verdict(matches: bool, has_effect: bool, has_head: bool) -> str:
    if not matches:
        return "It does not match PEFT. If PEFT warned of missing keys, it is PEFT that left part of the adapter out."
    if not has_effect and has_head:
        return "It matches PEFT, but its LoRA changes nothing: only its head acts."
    if not has_effect:
        return "It matches PEFT, but changes nothing: it answers as the base does."
    return "It matches PEFT."
