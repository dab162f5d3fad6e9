"""Runs an adapter in lorakit and in PEFT on the same tokens, and compares their log-probabilities."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch

from lorakit.base.errors import AdapterError
from lorakit.base.options import EngineOptions
from lorakit.base.settings import DefaultLimit, Request
from lorakit.cli.adapters.peft_oracle import peft_scores
from lorakit.cli.adapters.probe_image import TILES, ProbeImage
from lorakit.engine.assembly import assemble
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.streams import complete
from lorakit.lora.config import AdapterConfig
from lorakit.lora.source import AdapterSource
from lorakit.results import Completion

# A tuned model is so sure of its own answers that a wrong scale hides there. It shows on unfamiliar text.
_PROMPTS = [
    "The harbour froze in January, so 214 crates of lemons went north by rail, and arrived a week late.",
    "def mean(values):\n    return sum(values) / len(values)\n\nWhat does this do for an empty list?",
]
_NEW_TOKENS = DefaultLimit(16)
_MOST_TRAINED_TOKENS = 16
# Well above what two honest float32 runs differ by.
_LEAST_EFFECT = 1e-3


def compare_with_peft(
    source: AdapterSource,
    model: str | None,
    prompts: list[str] | None,
    tolerance: float,
    allow_unknown_fields: bool,
    quantize: str | None,
) -> dict[str, Any]:
    config = source.config(allow_unknown_fields)
    if not (model := model or config.base_name):
        raise AdapterError(f"{source.label} names no base model. Give one with --model.")
    EngineOptions.parse({"quantize": quantize})  # so that a slip is refused before the long part
    options = {"dtype": "float32", "max_image_tiles": TILES, "allow_unknown_fields": allow_unknown_fields}
    opened = partial(_open_core, model, adapters={"adapter": source.weights_path}, **options)
    # Each engine is closed before the next model loads, so that only one float32 copy is in memory.
    with opened() as core:
        probe = ProbeImage(core.model.vision) if core.model.vision else None
        backend, completions = core.stats()["backend"], _run(core, prompts or _PROMPTS, config, probe)
    ours = torch.cat([_our_scores(completion) for completion in completions])
    base, theirs = peft_scores(source, model, completions, probe, allow_unknown_fields)
    scored = ~ours.isnan()  # Mllama's image token has no score
    ours, base, theirs = ours[scored], base[scored], theirs[scored]
    distances = (ours - base).nan_to_num(0.0).abs()
    difference, distance = float((ours - theirs).abs().max()), float(distances.max())
    return {
        "ok": difference <= tolerance and distance > _LEAST_EFFECT,
        "verdict": _verdict(difference <= tolerance, distance > _LEAST_EFFECT),
        "largest_difference": difference,
        "distance_from_base": distance,
        "tolerance": tolerance,
        "compared": len(ours),
        "model": model,
        "backend": backend,
    } | ({"quantized": _rounding(opened, quantize, completions, probe, distances.mean())} if quantize else {})


def _open_core(model: str, **options: Any) -> closing[EngineCore]:
    return closing(assemble(model, EngineOptions.parse(options)))


def _generate(core: EngineCore, requests: list[Request], **settings: Any) -> list[Completion]:
    completions = complete(core.prepare(requests, {"adapter": "adapter", **settings}, chat=False))
    assert isinstance(completions, list)
    return completions


def _verdict(matches: bool, has_effect: bool) -> str:
    if not matches:
        return "It does not match PEFT. If PEFT warned of missing keys, it is PEFT that left part of the adapter out."
    return "It matches PEFT." if has_effect else "It matches PEFT, but changes nothing: it answers as the base does."


def _rounding(
    opened: Callable[..., closing[EngineCore]],
    quantize: str,
    completions: list[Completion],
    probe: ProbeImage | None,
    effect: torch.Tensor,
) -> dict[str, Any]:
    """The same tokens on the quantised base. `effect` is the adapter's own mean change."""
    sequences = (each.prompt_token_ids + each.token_ids for each in completions)
    requests = [Request(ids, images=probe.image if probe and probe.token in ids else None) for ids in sequences]
    with opened(quantize=quantize) as core:
        rounded = _generate(core, requests, max_tokens=0, prompt_logprobs=True, top_logprobs=1)
    pairs = list(zip(completions, rounded, strict=True))
    changes = torch.cat([(_our_scores(one) - _our_scores(other)).abs() for one, other in pairs])
    alike = [a == b for one, other in pairs for a, b in zip(_likeliest(one), _likeliest(other), strict=True)]
    return {
        "kind": quantize,
        "largest_difference": float(changes.nan_to_num(0.0).max()),
        "mean_difference": float(changes.nanmean()),
        "mean_distance_from_base": float(effect),
        "same_likeliest_token": sum(alike) / len(alike),
    }


def _likeliest(completion: Completion) -> list[int]:
    ranked = [*(completion.prompt_top_logprobs or []), *(completion.top_logprobs or [])]
    return [next(iter(each)) for each in ranked if each]


def _run(core: EngineCore, prompts: list[str], config: AdapterConfig, probe: ProbeImage | None) -> list[Completion]:
    """Each prompt also gets the tokens without which some kinds of adapter do nothing."""
    trained = sorted({token for tokens in config.trainable_tokens.values() for token in tokens})[:_MOST_TRAINED_TOKENS]
    requests = [*map(Request, prompts), *([Request(probe.prompt, images=probe.image)] if probe else [])]
    encoded = [done.prompt_token_ids for done in _generate(core, requests, max_tokens=1)]
    inputs = [
        Request([*ids[:4], *config.invocation, *trained, *ids[4:]], **request.settings)
        for ids, request in zip(encoded, requests, strict=True)
    ]
    # PEFT would start an activated LoRA again at an invocation in the answer, and look for a second image.
    bias = dict.fromkeys([*config.invocation[:1], *(probe.unsaid if probe else ())], -1e9)
    scores = {"top_logprobs": 1, "prompt_logprobs": True, "ignore_eos": True, "logit_bias": bias}
    completions: list[Completion] = _generate(core, inputs, max_tokens=_NEW_TOKENS, **scores)
    if error := next(filter(None, (completion.error for completion in completions)), None):
        raise AdapterError(error)
    return completions


def _our_scores(completion: Completion) -> torch.Tensor:
    scores = [*(completion.prompt_logprobs or [])[1:], *(completion.logprobs or [])]
    return torch.tensor([torch.nan if score is None else score for score in scores])
