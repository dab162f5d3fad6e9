"""Reads `adapter_config.json`, and refuses by name what lorakit would not compute as PEFT does."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from lorakit.base.checks import Checker
from lorakit.base.errors import AdapterError
from lorakit.base.events import TaskName
from lorakit.lora.quantization import NF4_AS_UNSLOTH
from lorakit.lora.targeting import Pattern, Targeting, selects, without_wrappers

CONFIG_FILE = "adapter_config.json"
MAX_RANK = 4096
# The usual causes of tensors that do not fit, with which a refusal ends.
ANOTHER_BASE = "Is it for another base model?"
ANOTHER_CONFIG = "Is the config from another run?"

_FIELDS_READ = {
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "target_parameters",
    "peft_version",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "init_lora_weights",
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "ensure_weight_tying",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "velora_config",
    "monteclora_config",
    # PEFT ignores these two, and a classifier's labels may be written in them.
    "id2label",
    "label2id",
}
# These steer training, or say what the tensors tell more surely.
_FIELDS_WITHOUT_EFFECT = {
    "auto_mapping",
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "bias",
    "fan_in_fan_out",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    "modules_to_tie",
    "target_modules_to_tie",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "lora_B_layout",  # Unsloth's. The tensors are in PEFT's order by the time that they are read
}
# Unsloth notes how it trained, in fields that PEFT ignores.
_NOTE_PREFIX = "unsloth_"
# Its older versions put this in `revision`, though no base has such a branch.
_NOTE_AS_REVISION = "unsloth"
_UNSUPPORTED_VARIANTS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
}
# By PEFT's task_type.
_TASKS: dict[str, TaskName] = {
    "CAUSAL_LM": "generate",
    "SEQ_CLS": "classify",
    "FEATURE_EXTRACTION": "embed",
}
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_TRAINING_ONLY_VARIANTS = ("velora", "monteclora")
_NOT_ON_PARAMETERS = ("use_dora", "lora_bias", "alora_invocation_tokens")
_VERSION = re.compile(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})")

_check = Checker(AdapterError)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class AdapterConfig:
    task: TaskName | None  # None if the config has no task_type
    base_name: str | None
    base_revision: str | None
    # How the base was quantised in training, by the names of `quantization.py`. None if nothing says.
    base_quantization: str | None
    rank: int
    alpha: float
    rank_stabilised: bool
    rank_pattern: Mapping[Pattern, int]
    alpha_pattern: Mapping[Pattern, float]
    targeting: Targeting | None  # None where PEFT never reads this config, so that the tensors alone decide
    target_parameters: frozenset[str]  # the ends of their names
    peft_version: tuple[int, ...] | None  # of the PEFT that wrote it
    starts_random: bool  # lora_B was not zero before training
    dora: bool
    lora_bias: bool
    saved_modules: tuple[str, ...]
    keeps_tables_tied: bool
    # By the end of a module's name, or None for the embedding.
    trainable_tokens: Mapping[str | None, tuple[int, ...]]
    invocation: tuple[int, ...]
    # Tensors with these words in their keys play no part in inference.
    training_extras: tuple[str, ...]

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.rank)

    def alpha_of(self, module: str) -> float:
        return _first_match(self.alpha_pattern, module, self.alpha)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return self.alpha_of(module) / (math.sqrt(rank) if self.rank_stabilised else rank)

    def targets_parameter(self, name: str) -> bool:
        return selects(self.target_parameters, name)

    def tokens_of(self, module: str) -> tuple[int, ...]:
        for name, tokens in self.trainable_tokens.items():
            if name is None or module.endswith(name):
                return tokens
        # A tied head follows its embedding.
        return next(iter(self.trainable_tokens.values()), ())

    def names_as_saved(self, module: str) -> bool:
        """Whether `modules_to_save` names this module or one that holds it."""
        return any(f".{name}." in f".{module}." for name in self.saved_modules)

    def saves_whole(self, module: str) -> bool:
        """Also by the rule of an older PEFT, under which "norm" meant "input_layernorm" too."""
        return self.names_as_saved(module) or module.endswith(self.saved_modules)


def parse_config(fields: Mapping[str, Any], allow_unknown_fields: bool = False) -> AdapterConfig:
    _refuse_unsupported_variants(fields)
    if not allow_unknown_fields:
        _refuse_unknown_fields(fields)
    saved_modules = _list("modules_to_save", fields.get("modules_to_save"))
    revision = _optional_text(fields, "revision")
    return AdapterConfig(
        task=_TASKS.get(fields.get("task_type") or ""),
        base_name=_optional_text(fields, "base_model_name_or_path"),
        base_revision=None if revision == _NOTE_AS_REVISION else revision,
        base_quantization=NF4_AS_UNSLOTH if _is_noted_as_qlora(fields) else None,
        rank=_rank("r", fields.get("r")),
        alpha=_alpha("lora_alpha", fields.get("lora_alpha")),
        rank_stabilised=_flag(fields, "use_rslora"),
        rank_pattern=_patterns(fields, "rank_pattern", _rank),
        alpha_pattern=_patterns(fields, "alpha_pattern", _alpha),
        targeting=Targeting.parse(fields),
        target_parameters=_names(fields, "target_parameters"),
        peft_version=_version(fields.get("peft_version")),
        starts_random=fields.get("init_lora_weights") is False,
        dora=_flag(fields, "use_dora"),
        lora_bias=_flag(fields, "lora_bias"),
        saved_modules=tuple(without_wrappers(_check.text("modules_to_save", name)) for name in saved_modules),
        keeps_tables_tied=_flag(fields, "ensure_weight_tying"),
        trainable_tokens=_trainable_tokens(fields.get("trainable_token_indices")),
        invocation=_token_ids("alora_invocation_tokens", fields.get("alora_invocation_tokens")),
        training_extras=tuple(word for word in _TRAINING_ONLY_VARIANTS if fields.get(f"{word}_config") is not None),
    )


def _is_noted_as_qlora(fields: Mapping[str, Any]) -> bool:
    return fields.get("unsloth_training_method") == "qlora" or fields.get("unsloth_load_in_4bit") is True


def _refuse_unsupported_variants(fields: Mapping[str, Any]) -> None:
    if fields.get("peft_type") != "LORA":
        raise AdapterError(f"peft_type is {fields.get('peft_type')!r}, and lorakit runs only 'LORA' adapters.")
    task_type = fields.get("task_type")
    if task_type not in (None, *_TASKS):
        raise AdapterError(f"task_type is {task_type!r}, and lorakit runs only {', '.join(_TASKS)} adapters.")
    if fields.get("alora_invocation_tokens") and task_type not in (None, "CAUSAL_LM"):
        raise AdapterError(f"activated LoRA is not supported with task_type {task_type!r}, nor is it by PEFT.")
    init = str(fields.get("init_lora_weights")).lower()
    if init.startswith(_INITS_THAT_CHANGE_THE_BASE):
        cure = "Save it with save_pretrained(..., path_initial_model_for_weight_conversion=...) to convert it."
        if init == "loftq":
            cure = "Serve the base that LoftQ saved, and set init_lora_weights to true."
        raise AdapterError(f"init_lora_weights={init!r} means that it was trained on a changed base. {cure}")
    for name, meaning in _UNSUPPORTED_VARIANTS.items():
        if fields.get(name):
            cure = "Merge it into its base with PEFT, and serve that."
            raise AdapterError(f"{name} ({meaning}) is not supported. {cure}")
    for name in _NOT_ON_PARAMETERS:
        if fields.get(name) and fields.get("target_parameters"):
            raise AdapterError(f"{name} is not supported with target_parameters, nor is it by PEFT.")


def _refuse_unknown_fields(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        is_known = name in _FIELDS_READ or name in _FIELDS_WITHOUT_EFFECT
        if value and not is_known and not name.startswith(_NOTE_PREFIX):
            raise AdapterError(
                f"{name} is set, and lorakit does not know its effect. It may be from a newer PEFT. "
                "To go on regardless, pass allow_unknown_fields=True or --allow-unknown-fields."
            )


def _optional_text(fields: Mapping[str, Any], name: str) -> str | None:
    return _check.text(name, fields[name]) if fields.get(name) else None


def _flag(fields: Mapping[str, Any], name: str) -> bool:
    return _check.flag(name, fields.get(name) or False)


def _rank(name: str, value: object) -> int:
    return _check.whole(name, value, 1, MAX_RANK)


def _alpha(name: str, value: object) -> float:
    return _check.number(name, value, -1e9, 1e9)


def _list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | None):
        raise _check.refuse(name, "a list", value)
    return value or []


def _names(fields: Mapping[str, Any], name: str) -> frozenset[str]:
    return frozenset(without_wrappers(_check.text(f"A name in {name}", each)) for each in _list(name, fields.get(name)))


def _version(value: object) -> tuple[int, ...] | None:
    match = _VERSION.match(str(value))
    return tuple(map(int, match.groups())) if match else None


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(_check.whole(f"A token id in {name}", token, 0) for token in _list(name, value))


def _trainable_tokens(value: object) -> dict[str | None, tuple[int, ...]]:
    if not value:
        return {}
    by_table = value if isinstance(value, dict) else {None: value}
    return {table: _token_ids("trainable_token_indices", ids) for table, ids in by_table.items()}


def _patterns(fields: Mapping[str, Any], name: str, check: Callable[[str, object], _Value]) -> dict[Pattern, _Value]:
    """A key is a regex for the end of a module's path, from a dot on."""
    given = fields.get(name) or {}
    if not isinstance(given, dict):
        raise _check.refuse(name, "an object", given)
    patterns = {}
    for key, value in given.items():
        pattern = Pattern(name, rf"(?:.*\.)?(?:{key})")
        patterns[pattern] = check(f"A value in {name}", value)
    return patterns


def _first_match(patterns: Mapping[Pattern, _Value], module: str, default: _Value) -> _Value:
    for pattern, value in patterns.items():
        if pattern.fullmatch(module):
            return value
    return default
