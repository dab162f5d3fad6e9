"""Runs an adapter in lorakit and in PEFT on the same tokens, and compares what they give."""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lorakit.base.errors import AdapterError, LorakitError, ModelError, OptionError
from lorakit.base.hub import ModelIdentity, Repository, is_path
from lorakit.base.options import EngineOptions
from lorakit.base.settings import DefaultLimit, Request
from lorakit.cli.adapters.peft_oracle import peft_scores
from lorakit.cli.adapters.probe_image import TILES, ProbeImage
from lorakit.cli.adapters.task_verification import TaskProbe
from lorakit.engine.assembly import assemble
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.streams import complete
from lorakit.engine.model_choice import implied_quantize
from lorakit.lora import quantization
from lorakit.lora.config import AdapterConfig
from lorakit.lora.source import AdapterSource
from lorakit.lora.wrong_base import WrongBaseWarning, describe_wrong_base
from lorakit.models.config import read_config
from lorakit.models.formats import choose_format, full_model_of
from lorakit.results import Completion

# A tuned model is so sure of its own answers that a wrong scale hides there. It shows on unfamiliar text.
_PROMPTS = [
    "The harbour froze in January, so 214 crates of lemons went north by rail, and arrived a week late.",
    "def mean(values):\n    return sum(values) / len(values)\n\nWhat does this do for an empty list?",
]
_NEW_TOKENS = DefaultLimit(16)
_MOST_TRAINED_TOKENS = 16
# Special tokens go in after so many of a prompt's own, so that most of it is scored under their effect.
_INSERTION_POINT = 4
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
    EngineOptions.parse({"quantize": quantize})  # so that a slip is refused before the long part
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
        about = {"model": model, "backend": core.stats()["backend"], "task": core.capabilities(_ADAPTER).main_task}
        if about["task"] == "generate":
            image = ProbeImage(core.model.vision) if core.model.vision else None
            completions = _run(core, prompts or _PROMPTS, config, image)
        else:
            probe = TaskProbe.of(core, _ADAPTER, prompts or _PROMPTS, _trained_tokens(config))
            ours = probe.in_lorakit(core)
    if about["task"] == "generate":
        ours = torch.cat([_our_scores(completion) for completion in completions])
        base, theirs = peft_scores(source, served, completions, image, allow_unknown_fields)
    else:
        base, theirs = probe.in_peft(source, served, allow_unknown_fields)

    is_scored = ~ours.isnan()  # Mllama's image token has no score
    difference = float((ours - theirs)[is_scored].abs().max())
    distances = (ours - base)[is_scored].nan_to_num(0.0).abs()
    matches = difference <= tolerance
    has_effect = float(distances.max()) > _LEAST_EFFECT
    wrong_base = describe_wrong_base(config, served)
    report: dict[str, Any] = {
        "ok": matches and has_effect,
        "verdict": _verdict(matches, has_effect, has_head=about["task"] == "classify"),
        "warnings": [f"{wrong_base} PEFT ran on the same base, so a match does not help."] if wrong_base else [],
        "largest_difference": difference,
        "distance_from_base": float(distances.max()),
        "tolerance": tolerance,
        "compared": len(distances),
        "quantization": quantized_as,
        **about,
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
        if about["task"] == "generate":
            rounded, agreement = _run_again(core, completions, image)
        else:
            rounded = probe.in_lorakit(core)
            agreement = {}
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


def _generate(core: EngineCore, requests: list[Request], **settings: Any) -> list[Completion]:
    completions = complete(core.prepare(requests, {"adapter": _ADAPTER, **settings}, chat=False))
    assert isinstance(completions, list)
    return completions


def _trained_tokens(config: AdapterConfig) -> list[int]:
    trained = {token for tokens in config.trainable_tokens.values() for token in tokens}
    return sorted(trained)[:_MOST_TRAINED_TOKENS]


def _run(core: EngineCore, prompts: list[str], config: AdapterConfig, probe: ProbeImage | None) -> list[Completion]:
    """Each prompt also gets the tokens without which some kinds of adapter do nothing."""
    inserted = [*config.invocation, *_trained_tokens(config)]
    requests = [Request(prompt) for prompt in prompts]
    # PEFT would start an activated LoRA again at an invocation in the answer, and look for a second image.
    banned = list(config.invocation[:1])
    if probe:
        requests.append(Request(probe.prompt, images=probe.image))
        banned += probe.banned_tokens

    extended = []
    for request, tokenized in zip(requests, _generate(core, requests, max_tokens=1), strict=True):
        ids = list(tokenized.prompt_token_ids)
        ids[_INSERTION_POINT:_INSERTION_POINT] = inserted
        extended.append(Request(ids, **request.settings))
    completions = _generate(
        core,
        extended,
        max_tokens=_NEW_TOKENS,
        top_logprobs=1,
        prompt_logprobs=True,
        ignore_eos=True,
        logit_bias=dict.fromkeys(banned, -1e9),
    )
    for completion in completions:
        if completion.error:
            raise AdapterError(completion.error)
    return completions


def _our_scores(completion: Completion) -> torch.Tensor:
    prompt_scores = (completion.prompt_logprobs or [])[1:]
    scores = [*prompt_scores, *(completion.logprobs or [])]
    return torch.tensor([torch.nan if score is None else score for score in scores])


def _verdict(matches: bool, has_effect: bool, has_head: bool) -> str:
    if not matches:
        return "It does not match PEFT. If PEFT warned of missing keys, it is PEFT that left part of the adapter out."
    if not has_effect and has_head:
        return "It matches PEFT, but its LoRA changes nothing: only its head acts."
    if not has_effect:
        return "It matches PEFT, but changes nothing: it answers as the base does."
    return "It matches PEFT."


def _run_again(
    core: EngineCore, completions: list[Completion], probe: ProbeImage | None
) -> tuple[torch.Tensor, dict[str, float]]:
    """The scores of the same tokens on another engine, and how often its likeliest token is the same."""
    requests = []
    for completion in completions:
        ids = completion.prompt_token_ids + completion.token_ids
        image = probe.image if probe and probe.token in ids else None
        requests.append(Request(ids, images=image))
    again = _generate(core, requests, max_tokens=0, prompt_logprobs=True, top_logprobs=1)
    is_same = _likeliest_tokens(completions) == _likeliest_tokens(again)
    scores = torch.cat([_our_scores(completion) for completion in again])
    return scores, {"same_likeliest_token": int(is_same.sum()) / len(is_same)}


def _likeliest_tokens(completions: list[Completion]) -> torch.Tensor:
    tokens = []
    for completion in completions:
        rankings = [*(completion.prompt_top_logprobs or []), *(completion.top_logprobs or [])]
        tokens += [next(iter(ranking)) for ranking in rankings if ranking]
    return torch.tensor(tokens)
