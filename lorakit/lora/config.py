"""Reads `adapter_config.json`, and refuses by name what lorakit would not compute as PEFT does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import regex

from lorakit.base.checks import Checker
from lorakit.base.errors import AdapterError, first_line

MAX_RANK = 4096
_PATTERN_SECONDS = 1.0

_READ = {
    *("peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "init_lora_weights", "bias", "use_dora", "lora_bias", "modules_to_save"),
    *("trainable_token_indices", "alora_invocation_tokens", "velora_config", "monteclora_config"),
}
# These steer training, or choose targets, which the tensors tell more surely.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("modules_to_tie", "target_modules_to_tie"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_OTHER_MATHEMATICS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_check = Checker(AdapterError)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class AdapterConfig:
    base_name: str | None
    rank: int
    alpha: float
    rank_stabilised: bool
    rank_pattern: Mapping[regex.Pattern[str], int]
    alpha_pattern: Mapping[regex.Pattern[str], float]
    dora: bool
    lora_bias: bool
    saved_modules: tuple[str, ...]
    trainable_tokens: Mapping[str | None, tuple[int, ...]]  # by the end of a module's name, or None for the embedding
    invocation: tuple[int, ...]
    training_extras: tuple[str, ...]  # tensors with these words in their keys play no part in inference

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)

    def tokens_of(self, module: str) -> tuple[int, ...]:
        named = (tokens for name, tokens in self.trainable_tokens.items() if name is None or module.endswith(name))
        return next(named, next(iter(self.trainable_tokens.values()), ()))  # a tied head follows its embedding

    def saves_whole(self, module: str) -> bool:
        return any(f".{name}." in f".{module}." or module.endswith(name) for name in self.saved_modules)


def parse_config(fields: Mapping[str, Any], allow_unknown_fields: bool = False) -> AdapterConfig:
    _refuse_other_mathematics(fields)
    for name, value in fields.items():
        if value and not allow_unknown_fields and name not in _READ and name not in _WITHOUT_EFFECT:
            raise AdapterError(
                f"{name} is set, and lorakit does not know its effect. It may be from a newer PEFT. To go on "
                "regardless, pass allow_unknown_fields=True or --allow-unknown-fields."
            )
    tokens = fields.get("trainable_token_indices") or {}
    tokens = tokens if isinstance(tokens, dict) else {None: tokens}
    base_name = fields.get("base_model_name_or_path")
    return AdapterConfig(
        base_name=_check.text("base_model_name_or_path", base_name) if base_name else None,
        rank=_rank("r", fields.get("r")),
        alpha=_alpha("lora_alpha", fields.get("lora_alpha")),
        rank_stabilised=_check.flag("use_rslora", fields.get("use_rslora") or False),
        rank_pattern={key: _rank("A rank in rank_pattern", value) for key, value in _patterns(fields, "rank_pattern")},
        alpha_pattern={
            key: _alpha("An alpha in alpha_pattern", value) for key, value in _patterns(fields, "alpha_pattern")
        },
        dora=_check.flag("use_dora", fields.get("use_dora") or False),
        lora_bias=_check.flag("lora_bias", fields.get("lora_bias") or False),
        saved_modules=tuple(
            _check.text("modules_to_save", name) for name in _list("modules_to_save", fields.get("modules_to_save"))
        ),
        trainable_tokens={name: _token_ids("trainable_token_indices", ids) for name, ids in tokens.items()},
        invocation=_token_ids("alora_invocation_tokens", fields.get("alora_invocation_tokens")),
        training_extras=tuple(word for word in ("velora", "monteclora") if fields.get(f"{word}_config") is not None),
    )


def _refuse_other_mathematics(fields: Mapping[str, Any]) -> None:
    if fields.get("peft_type") != "LORA":
        raise AdapterError(f"peft_type is {fields.get('peft_type')!r}, and lorakit runs only 'LORA' adapters.")
    if fields.get("task_type") not in (None, "CAUSAL_LM"):
        raise AdapterError(f"task_type is {fields['task_type']!r}, and lorakit runs only 'CAUSAL_LM' adapters.")
    start = str(fields.get("init_lora_weights")).lower()
    if start.startswith(_CHANGES_THE_BASE):
        cure = "Save it with save_pretrained(..., path_initial_model_for_weight_conversion=...) to convert it."
        if start == "loftq":
            cure = "Serve the base that LoftQ saved, and set init_lora_weights to true."
        raise AdapterError(f"init_lora_weights={start!r} means that it was trained on a changed base. {cure}")
    for name, meaning in _OTHER_MATHEMATICS.items():
        if fields.get(name):
            raise AdapterError(
                f"{name} ({meaning}) is not supported. Merge it into its base with PEFT, and serve that."
            )


def _rank(name: str, value: object) -> int:
    return _check.whole(name, value, 1, MAX_RANK)


def _alpha(name: str, value: object) -> float:
    return _check.number(name, value, -1e9, 1e9)


def _list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | None):
        raise _check.refuse(name, "a list", value)
    return value or []


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(_check.whole(f"A token id in {name}", token, 0) for token in _list(name, value))


def _patterns(fields: Mapping[str, Any], name: str) -> list[tuple[regex.Pattern[str], object]]:
    """A key is a regex for the end of a module's path, from a dot on."""
    patterns = fields.get(name) or {}
    if not isinstance(patterns, dict):
        raise _check.refuse(name, "an object", patterns)
    try:
        return [(regex.compile(rf"(?:.*\.)?(?:{key})"), value) for key, value in patterns.items()]
    except (regex.error, ValueError, RecursionError) as error:
        raise AdapterError(f"a key of {name} is not a valid regex ({first_line(error)}).") from None


def _first_match(patterns: Mapping[regex.Pattern[str], _Value], module: str, default: _Value) -> _Value:
    try:
        matches = (value for pattern, value in patterns.items() if pattern.fullmatch(module, timeout=_PATTERN_SECONDS))
        return next(matches, default)
    except TimeoutError:
        raise AdapterError("a key of rank_pattern or alpha_pattern takes too long to match. Simplify it.") from None
