"""Reads `adapter_config.json`, and refuses by name what lorakit would not compute as PEFT does."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lorakit.checks import Checker
from lorakit.errors import AdapterError, first_line

CONFIG_FILE = "adapter_config.json"

_READ = {"peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora"}
_READ |= {"rank_pattern", "alpha_pattern", "init_lora_weights", "bias"}
# These steer training, or choose targets, which the tensors tell more surely.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trainable tokens",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_check = Checker(AdapterError)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class AdapterConfig:
    base_name: str | None
    base_revision: str | None
    rank: int
    alpha: float
    rank_stabilised: bool
    rank_pattern: Mapping[re.Pattern[str], int]
    alpha_pattern: Mapping[re.Pattern[str], float]

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark and UTF-16 read too
    except (OSError, ValueError, RecursionError) as error:
        raise AdapterError(f"{path} cannot be read as JSON ({first_line(error)}). Save it again.") from None
    if not isinstance(fields, dict):
        raise AdapterError(f"{path} is not a PEFT config: it holds no JSON object.")
    return fields


def read_config(path: Path) -> AdapterConfig:
    fields = read_fields(path)
    try:
        _refuse_other_mathematics(fields)
        return _parse(fields)
    except AdapterError as error:
        raise AdapterError(f"{path}: {error}") from None


def _refuse_other_mathematics(fields: Mapping[str, Any]) -> None:
    if fields.get("peft_type") != "LORA":
        raise AdapterError(f"peft_type is {fields.get('peft_type')!r}, and lorakit runs only 'LORA' adapters.")
    if fields.get("task_type") not in (None, "CAUSAL_LM"):
        raise AdapterError(f"task_type is {fields['task_type']!r}, and lorakit runs only 'CAUSAL_LM' adapters.")
    if fields.get("bias") not in (None, "none"):
        raise AdapterError(f"bias={fields['bias']!r} (saved biases) is not supported.")
    start = str(fields.get("init_lora_weights")).lower()
    if start.startswith(_CHANGES_THE_BASE):
        cure = "Save it with save_pretrained(..., path_initial_model_for_weight_conversion=...) to convert it."
        if start == "loftq":
            cure = "Serve the base that LoftQ saved, and set init_lora_weights to true."
        raise AdapterError(f"init_lora_weights={start!r} means that it was trained on a changed base. {cure}")
    for name, value in fields.items():
        if name in _UNSUPPORTED and value:
            raise AdapterError(f"{name} ({_UNSUPPORTED[name]}) is not supported.")
        if name not in _READ and name not in _WITHOUT_EFFECT and value:
            raise AdapterError(f"{name} is set, and lorakit does not know its effect. Is it from a newer PEFT?")


def _parse(fields: Mapping[str, Any]) -> AdapterConfig:
    def rank(name: str, value: object) -> int:
        return _check.whole(name, value, 1)

    def alpha(name: str, value: object) -> float:
        return _check.number(name, value, -1e9, 1e9)

    def text(name: str) -> str | None:
        return _check.text(name, fields[name]) if fields.get(name) else None

    ranks, alphas = _patterns(fields, "rank_pattern"), _patterns(fields, "alpha_pattern")
    return AdapterConfig(
        base_name=text("base_model_name_or_path"),
        base_revision=text("revision"),
        rank=rank("r", fields.get("r")),
        alpha=alpha("lora_alpha", fields.get("lora_alpha")),
        rank_stabilised=_check.flag("use_rslora", fields.get("use_rslora") or False),
        rank_pattern={key: rank("A rank in rank_pattern", value) for key, value in ranks.items()},
        alpha_pattern={key: alpha("An alpha in alpha_pattern", value) for key, value in alphas.items()},
    )


def _patterns(fields: Mapping[str, Any], name: str) -> dict[re.Pattern[str], object]:
    """A key is a regex for the end of a module's path, from a dot on."""
    patterns = fields.get(name) or {}
    if not isinstance(patterns, dict):
        raise _check.refuse(name, "an object", patterns)
    try:
        return {re.compile(rf"(?:.*\.)?(?:{key})"): value for key, value in patterns.items()}
    except re.error as error:
        raise AdapterError(f"a key of {name} is not a valid regex ({first_line(error)}).") from None


def _first_match(patterns: Mapping[re.Pattern[str], _Value], module: str, default: _Value) -> _Value:
    return next((value for pattern, value in patterns.items() if pattern.fullmatch(module)), default)
