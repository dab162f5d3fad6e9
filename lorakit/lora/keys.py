"""Sorts an adapter's tensors by module and role, from their keys and shapes alone."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

from lorakit.base.errors import AdapterError
from lorakit.lora.base import BARE_MATRIX, BARE_MATRIX_AS_MODULE
from lorakit.lora.config import ANOTHER_CONFIG, AdapterConfig
from lorakit.lora.files import Shapes
from lorakit.lora.targeting import without_wrappers

# "down" and "up" are LoRA's A and B. On an embedding they are "table_down" and "table_up".
# A "parameter" is saved whole and is not called weight or bias. It counts as a module of its own.
Role: TypeAlias = Literal[
    "down", "up", "table_down", "table_up", "up_bias", "magnitude", "tokens", "weight", "bias", "parameter"
]

LORA_ROLES: tuple[Role, ...] = ("down", "up", "table_down", "table_up")

# What some routers have beside their weight.
ROUTER_VECTORS = ("e_score_correction_bias", "scale", "per_expert_scale")
# Those that a backend has no site for. They are known so that a refusal can say what they are.
FIXED_PARAMETERS = ("sinks", "A_log", "dt_bias", "D", "layer_scalar", "expert_bias")
_PARAMETERS = "|".join([r"(?:gate_up|up|down)_proj(?:_bias)?", *ROUTER_VECTORS, *FIXED_PARAMETERS])
# The adapter's name, which a plain `state_dict()` leaves in.
_NAME = r"(?:\.[^.]+)"
_OWN_TENSOR = rf"(?:token_adapter\.)?(?:base_layer\.|modules_to_save{_NAME}\.)?"
_ENDINGS: dict[Role, str] = {
    "down": rf"lora_A{_NAME}?\.weight",
    "up": rf"lora_B{_NAME}?\.weight",
    "table_down": rf"lora_embedding_A{_NAME}?",
    "table_up": rf"lora_embedding_B{_NAME}?",
    "up_bias": rf"lora_B{_NAME}?\.bias",
    "magnitude": rf"lora_magnitude_vector{_NAME}?(?:\.weight)?",
    "tokens": rf"(?:token_adapter\.)?trainable_tokens_delta{_NAME}?",
    "weight": rf"{_OWN_TENSOR}weight",
    "bias": rf"{_OWN_TENSOR}bias",
    "parameter": rf"(?:modules_to_save{_NAME}\.)?(?P<leaf>{_PARAMETERS})",
}
_ANY_ENDING = "|".join(f"(?P<{role}>{ending})" for role, ending in _ENDINGS.items())
_KEY = re.compile(rf"(?P<module>.+?)\.(?:{_ANY_ENDING})")

PEFT_PREFIX = "base_model.model."
# What transformers calls the head of a decoder that classifies.
CLASSIFIER_HEAD = "score"
# DistributedDataParallel and DeepSpeed put this before every key.
_PARALLEL_PREFIX = "module."
_TINKER_HEAD = "unembed_tokens"
# Copies that PEFT leaves beside a saved module's own tensor.
_DUPLICATES = (
    ".modules_to_save.weight",
    ".modules_to_save.bias",
    ".original_module.weight",
    ".original_module.bias",
)
_LONGEST_KEY = 1000


@dataclass
class SavedModule:
    name: str  # as it was when saved, which is what the config's patterns were matched against
    keys: dict[Role, str] = field(default_factory=dict)
    parameter: str | None = None  # the one that its LoRA is on, if that is in target_parameters

    @property
    def pattern_name(self) -> str:
        """What rank_pattern and alpha_pattern are matched against."""
        return self.parameter or self.name

    @property
    def has_lora(self) -> bool:
        return "down" in self.keys or "table_down" in self.keys

    @property
    def first_key(self) -> str:
        return next(iter(self.keys.values()))

    @property
    def is_tinker_head(self) -> bool:
        """Tinker trains the head under a name of its own, which its config does not list."""
        return f"{_TINKER_HEAD}." in self.first_key

    @property
    def is_renamed(self) -> bool:
        """Whether its keys differ from PEFT's own, so that PEFT would not find them."""
        return not self.first_key.startswith(f"{PEFT_PREFIX}{self.name}.")


def sort_keys(shapes: Shapes, config: AdapterConfig) -> list[SavedModule]:
    by_name: dict[str, SavedModule] = {}
    for key, shape in shapes.items():
        parsed = _parse_key(key, config.training_extras)
        if parsed is None:
            continue
        name, role = parsed
        _check_gathered(key, role, shape)
        if name not in by_name:
            by_name[name] = SavedModule(name)
        keys = by_name[name].keys
        if role in keys:
            raise AdapterError(f"{key} and {keys[role]} are the same weight. Save one adapter alone.")
        keys[role] = key

    modules = list(by_name.values())
    for module in modules:
        _check_partners(module, config)
        _check_settings(module, config)
    _check_adapter(modules, config)
    return modules


def split_classifier_head(modules: list[SavedModule]) -> tuple[list[SavedModule], SavedModule | None]:
    """The modules of the base, and the classifier's head if there is one."""
    others = [module for module in modules if module.name != CLASSIFIER_HEAD]
    head = next((module for module in modules if module.name == CLASSIFIER_HEAD), None)
    return others, head


def kinds_of(modules: list[SavedModule], config: AdapterConfig) -> list[str]:
    """What it has beyond plain LoRA and a classifier's head, as far as the keys and the config show."""
    modules, _ = split_classifier_head(modules)
    roles = {role for module in modules for role in module.keys}
    with_weight = [module.name for module in modules if module.keys.keys() & {"weight", "parameter"}]
    kinds = {
        "DoRA": config.dora,
        "activated LoRA": bool(config.invocation),
        "lora_bias": "up_bias" in roles,
        "saved biases": "bias" in roles,
        "modules_to_save": any(map(config.saves_whole, with_weight)),
        "trainable tokens": "tokens" in roles,
    }
    return [kind for kind, present in kinds.items() if present]


@lru_cache(maxsize=4096)  # adapters of one model have the same keys, and a cold one is waited for
def _parse_key(key: str, training_extras: tuple[str, ...]) -> tuple[str, Role] | None:
    """The module and the role, or None for a tensor that inference does not use."""
    plain = without_wrappers(key).replace(BARE_MATRIX, BARE_MATRIX_AS_MODULE)
    if plain.endswith(_DUPLICATES) or any(word in key for word in training_extras):
        return None
    # Whatever stands before PEFT's prefix belongs to something that held the model in training.
    plain = plain.rpartition(PEFT_PREFIX)[2].removeprefix(_PARALLEL_PREFIX)
    match = _KEY.fullmatch(plain) if len(key) < _LONGEST_KEY else None
    if match is None:
        raise AdapterError(f"the tensor {key[:_LONGEST_KEY]} is of no kind that lorakit knows. Is it a LoRA adapter?")
    module = match["module"]
    if module.endswith(_TINKER_HEAD):
        module = "lm_head"
    if match["leaf"]:
        module = f"{module}.{match['leaf']}"
    role = next(role for role in _ENDINGS if match[role])
    return module, role


def _check_gathered(key: str, role: Role, shape: list[int]) -> None:
    """Training that shards weights across GPUs saves only placeholders or pieces, unless it gathers them first."""
    if 0 in shape:
        raise AdapterError(
            f"the tensor {key} is empty, as after a save under DeepSpeed ZeRO-3 or FSDP that did not gather "
            "the weights. Save with trainer.save_model() on every rank, and for ZeRO-3 set "
            "stage3_gather_16bit_weights_on_model_save."
        )
    if role in LORA_ROLES and len(shape) < 2:
        raise AdapterError(
            f"the tensor {key} has shape {shape}, and is not a matrix. Is it one rank's piece of a "
            "sharded model? Under FSDP, save a full state dict."
        )


def _check_partners(module: SavedModule, config: AdapterConfig) -> None:
    needs: list[tuple[Role, Role, str]] = [
        ("down", "up", "lora_B"),
        ("up", "down", "lora_A"),
        ("table_down", "table_up", "lora_embedding_B"),
        ("table_up", "table_down", "lora_embedding_A"),
        ("up_bias", "up", "lora_B.weight"),
    ]
    if config.dora:
        needs.append(("down", "magnitude", "lora_magnitude_vector"))
        needs.append(("table_down", "magnitude", "lora_magnitude_vector"))
    if config.lora_bias:
        needs.append(("up", "up_bias", "lora_B.bias"))
    for role, partner, partner_name in needs:
        if role in module.keys and partner not in module.keys:
            raise AdapterError(f"{module.keys[role]} has no {partner_name} beside it. Save the adapter again.")


def _check_settings(module: SavedModule, config: AdapterConfig) -> None:
    settings: list[tuple[Role, bool, str]] = [
        ("magnitude", config.dora and module.has_lora, "use_dora"),
        ("up_bias", config.lora_bias, "lora_bias"),
        ("tokens", bool(config.trainable_tokens), "trainable_token_indices"),
    ]
    for role, is_expected, setting in settings:
        if role in module.keys and not is_expected:
            raise AdapterError(f"{module.keys[role]} does not go with the config's {setting}. {ANOTHER_CONFIG}")


def _check_adapter(modules: list[SavedModule], config: AdapterConfig) -> None:
    if not any(module.has_lora for module in modules):
        raise AdapterError(
            "it holds no tensors of LoRA. Was the model wrapped by PEFT when it was saved? "
            "Under DeepSpeed ZeRO-3 or FSDP, were its weights gathered?"
        )
    if config.trainable_tokens and not any("tokens" in module.keys for module in modules):
        raise AdapterError("the config has trainable_token_indices, but no tensor holds their rows. Save it again.")
    if not config.invocation:
        return
    others = [kind for kind in kinds_of(modules, config) if kind != "activated LoRA"]
    if any("table_down" in module.keys for module in modules):
        others.append("LoRA on the embedding")
    if others:
        raise AdapterError(f"activated LoRA with {others[0]} is not supported: that would change the base's prefix.")
