"""Runs an adapter in lorakit and in PEFT on the same tokens, and compares their log-probabilities."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lorakit.cli.adapters.probe_image import TILES, ProbeImage
from lorakit.config import EngineOptions
from lorakit.engine.engine import Engine
from lorakit.errors import AdapterError, first_line
from lorakit.hub import Repository
from lorakit.lora.config import AdapterConfig
from lorakit.lora.conversion import convert
from lorakit.lora.source import PICKLE_FILE, WEIGHTS_FILE, AdapterSource
from lorakit.request import Completion, DefaultLimit, Request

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
    opened = partial(Engine, model, adapters={"adapter": source.weights_path}, **options)
    # Each engine is closed before the next model loads, so that only one float32 copy is in memory.
    with opened() as engine:
        probe = ProbeImage.for_engine(engine)
        backend, completions = engine.stats()["backend"], _run(engine, prompts or _PROMPTS, config, probe)
    ours = torch.cat([_our_scores(completion) for completion in completions])
    base, theirs = _peft_scores(source, model, completions, probe, allow_unknown_fields)
    scored = ~ours.isnan()  # Mllama's image token has no score
    ours, base, theirs = ours[scored], base[scored], theirs[scored]
    distances = (ours - base).nan_to_num(0.0).abs()
    difference, distance = float((ours - theirs).abs().max()), float(distances.max())
    verdict = "It matches PEFT."
    if not difference <= tolerance:
        verdict = (
            "It does not match PEFT. If PEFT warned of missing keys, it is PEFT that left part of the adapter out."
        )
    elif distance <= _LEAST_EFFECT:
        verdict = "It matches PEFT, but changes nothing: it answers as the base does."
    return {
        "ok": difference <= tolerance and distance > _LEAST_EFFECT,
        "verdict": verdict,
        "largest_difference": difference,
        "distance_from_base": distance,
        "tolerance": tolerance,
        "compared": len(ours),
        "model": model,
        "backend": backend,
    } | ({"quantized": _rounding(opened, quantize, completions, probe, distances.mean())} if quantize else {})


def _rounding(
    opened: Callable[..., Engine],
    quantize: str,
    completions: list[Completion],
    probe: ProbeImage | None,
    effect: torch.Tensor,
) -> dict[str, Any]:
    """The same tokens on the quantised base. `effect` is the adapter's own mean change."""
    requests = [
        Request(each.prompt_token_ids + each.token_ids, images=probe.image if probe and each.thumbnails else None)
        for each in completions
    ]
    with opened(quantize=quantize) as engine:
        rounded = engine.generate(requests, adapter="adapter", max_tokens=0, prompt_logprobs=True, top_logprobs=1)
    changes = torch.cat(
        [(_our_scores(one) - _our_scores(other)).abs() for one, other in zip(completions, rounded, strict=True)]
    )
    pairs = [
        pair
        for one, other in zip(completions, rounded, strict=True)
        for pair in zip(_likeliest(one), _likeliest(other), strict=True)
    ]
    return {
        "kind": quantize,
        "largest_difference": float(changes.nan_to_num(0.0).max()),
        "mean_difference": float(changes.nanmean()),
        "mean_distance_from_base": float(effect),
        "same_likeliest_token": sum(one == other for one, other in pairs) / len(pairs),
    }


def _likeliest(completion: Completion) -> list[int]:
    ranked = [*(completion.prompt_top_logprobs or []), *(completion.top_logprobs or [])]
    return [next(iter(each)) for each in ranked if each]


def _run(engine: Engine, prompts: list[str], config: AdapterConfig, probe: ProbeImage | None) -> list[Completion]:
    """Each prompt also gets the tokens without which some kinds of adapter do nothing."""
    trained = sorted({token for tokens in config.trainable_tokens.values() for token in tokens})[:_MOST_TRAINED_TOKENS]
    requests = [*map(Request, prompts), *([Request(probe.prompt, images=probe.image)] if probe else [])]
    encoded = [done.prompt_token_ids for done in engine.generate(requests, adapter="adapter", max_tokens=1)]
    inputs = [
        Request([*ids[:4], *config.invocation, *trained, *ids[4:]], **request.settings)
        for ids, request in zip(encoded, requests, strict=True)
    ]
    # PEFT would start an activated LoRA again at an invocation in the answer, and look for a second image.
    bias = dict.fromkeys([*config.invocation[:1], *(probe.unsaid if probe else ())], -1e9)
    scores = {"top_logprobs": 1, "prompt_logprobs": True, "ignore_eos": True, "logit_bias": bias}
    completions: list[Completion] = engine.generate(inputs, adapter="adapter", max_tokens=_NEW_TOKENS, **scores)
    if error := next(filter(None, (completion.error for completion in completions)), None):
        raise AdapterError(error)
    return completions


def _our_scores(completion: Completion) -> torch.Tensor:
    scores = [*(completion.prompt_logprobs or [])[1:], *(completion.logprobs or [])]
    return torch.tensor([torch.nan if score is None else score for score in scores])


def _peft_scores(
    source: AdapterSource,
    name: str,
    completions: list[Completion],
    probe: ProbeImage | None,
    allow_unknown_fields: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the base, and then of the adapter."""
    repository = Repository(name, AdapterError)
    repository.file("config.json")  # which pins a hub id to the commit that is in the cache
    where = {"revision": repository.revision, "subfolder": repository.subfolder}
    with tempfile.TemporaryDirectory() as scratch:
        assert source.weights_path is not None
        folder = source.weights_path.parent
        # Where PEFT can read the files itself, it must, so that our reader is under test too.
        if source.weights_path.name not in (WEIGHTS_FILE, PICKLE_FILE):
            convert(source, folder := Path(scratch), allow_unknown_fields)
        try:
            model = (AutoModelForImageTextToText if probe else AutoModelForCausalLM).from_pretrained(
                repository.location, dtype=torch.float32, attn_implementation="eager", **where
            )
            base = _scores(model, completions, probe)
            _resize_for(model, source)
            return base, _scores(PeftModel.from_pretrained(model, folder), completions, probe)
        except Exception as error:
            raise AdapterError(f"lorakit runs this adapter, but PEFT does not: {first_line(error)}.") from error


def _resize_for(model: Any, source: AdapterSource) -> None:
    """PEFT leaves it to its caller to make room for added tokens."""
    table = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    saved = (shape for key, shape in source.shapes().items() if f"{table}." in key and key.endswith("weight"))
    trained = (token + 1 for tokens in source.config(True).trainable_tokens.values() for token in tokens)
    rows = len(model.get_input_embeddings().weight)
    if (size := max([next(saved, [rows])[0], *trained])) != rows:
        model.resize_token_embeddings(size, mean_resizing=False)


@torch.no_grad()
def _scores(model: Any, completions: list[Completion], probe: ProbeImage | None) -> torch.Tensor:
    """NaN from the first token on that this model does not have."""
    scores, size = [], len(model.get_input_embeddings().weight)
    for completion in completions:
        tokens = completion.prompt_token_ids + completion.token_ids
        known = next((place for place, token in enumerate(tokens) if token >= size), len(tokens))
        ids = torch.tensor(tokens[:known], dtype=torch.long)
        row = torch.full((len(tokens) - 1,), torch.nan)
        if known > 1:
            image = probe.inputs(ids[None, :-1]) if probe else {}
            logprobs = model.eval()(input_ids=ids[None, :-1], **image).logits[0].log_softmax(-1)
            row[: known - 1] = logprobs.gather(1, ids[1:, None].clamp(max=logprobs.shape[1] - 1))[:, 0]
        scores.append(row)
    return torch.cat(scores)
