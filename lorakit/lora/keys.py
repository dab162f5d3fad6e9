"""Sorts an adapter's tensors by module and role, from their keys alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

from lorakit.base.errors import AdapterError
from lorakit.lora.config import AdapterConfig

Role: TypeAlias = Literal["down", "up", "table_down", "table_up", "up_bias", "magnitude", "tokens", "weight", "bias"]

# `NAME` is the adapter's name, which a plain `state_dict()` leaves in.
_ENDINGS: dict[Role, str] = {
    "down": r"lora_A(?:NAME)?\.weight",
    "up": r"lora_B(?:NAME)?\.weight",
    "table_down": r"lora_embedding_A(?:NAME)?",
    "table_up": r"lora_embedding_B(?:NAME)?",
    "up_bias": r"lora_B(?:NAME)?\.bias",
    "magnitude": r"lora_magnitude_vector(?:NAME)?(?:\.weight)?",
    "tokens": r"(?:token_adapter\.)?trainable_tokens_delta(?:NAME)?",
    "weight": r"(?:token_adapter\.)?(?:base_layer\.|modules_to_save(?:NAME)\.)?weight",
    "bias": r"(?:token_adapter\.)?(?:base_layer\.|modules_to_save(?:NAME)\.)?bias",
}
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:{})".format("|".join(f"(?P<{role}>{ending})" for role, ending in _ENDINGS.items())).replace(
        "NAME", r"\.[^.]+"
    )
)
_WRAPPERS = re.compile(r"^(?:(?:module\.)?base_model\.model\.)+")
# Copies that PEFT leaves beside a saved module's own tensor.
_DUPLICATES = (".modules_to_save.weight", ".modules_to_save.bias", ".original_module.weight", ".original_module.bias")
_LONGEST_KEY = 1000


@dataclass
class SavedModule:
    name: str  # as it was when saved, which is what the config's patterns were matched against
    keys: dict[Role, str] = field(default_factory=dict)

    @property
    def has_lora(self) -> bool:
        return "down" in self.keys or "table_down" in self.keys

    @property
    def first_key(self) -> str:
        return next(iter(self.keys.values()))


def sort_keys(keys: Iterable[str], config: AdapterConfig) -> list[SavedModule]:
    modules: dict[str, SavedModule] = {}
    for key in keys:
        if key.endswith(_DUPLICATES) or any(word in key for word in config.training_extras):
            continue
        name, role = _parse_key(key)
        module = modules.get(name) or modules.setdefault(name, SavedModule(name))
        if module.keys.setdefault(role, key) != key:
            raise AdapterError(f"{key} and {module.keys[role]} are the same weight. Save one adapter alone.")
    for module in modules.values():
        _check_roles(module, config)
    _check_promises(list(modules.values()), config)
    return list(modules.values())


@lru_cache(maxsize=4096)  # adapters of one model have the same keys, and a cold one is waited for
def _parse_key(key: str) -> tuple[str, Role]:
    plain = _WRAPPERS.sub("", key.replace("_orig_mod.", ""))  # which torch.compile inserts
    match = _KEY.fullmatch(plain) if len(key) < _LONGEST_KEY else None
    if match is None:
        raise AdapterError(f"the tensor {key[:_LONGEST_KEY]} is of no kind that lorakit knows. Is it a LoRA adapter?")
    return match["module"], next(role for role in _ENDINGS if match[role])


def kinds_of(modules: list[SavedModule], config: AdapterConfig) -> list[str]:
    """What it has beyond plain LoRA, as far as the keys and the config show."""
    roles = {role for module in modules for role in module.keys}
    kinds = {
        "DoRA": config.dora,
        "activated LoRA": bool(config.invocation),
        "lora_bias": "up_bias" in roles,
        "saved biases": "bias" in roles,
        "modules_to_save": any("weight" in module.keys and config.saves_whole(module.name) for module in modules),
        "trainable tokens": "tokens" in roles,
    }
    return [kind for kind, present in kinds.items() if present]


def _check_roles(module: SavedModule, config: AdapterConfig) -> None:
    needs: list[tuple[Role, Role, str]] = [
        ("down", "up", "lora_B"),
        ("up", "down", "lora_A"),
        ("table_down", "table_up", "lora_embedding_B"),
        ("table_up", "table_down", "lora_embedding_A"),
        ("up_bias", "up", "lora_B.weight"),
    ]
    if config.dora:
        needs += [("down", "magnitude", "lora_magnitude_vector"), ("table_down", "magnitude", "lora_magnitude_vector")]
    if config.lora_bias:
        needs.append(("up", "up_bias", "lora_B.bias"))
    for role, partner, partner_name in needs:
        if role in module.keys and partner not in module.keys:
            raise AdapterError(f"{module.keys[role]} has no {partner_name} beside it. Save the adapter again.")
    switches: list[tuple[Role, bool, str]] = [
        ("magnitude", config.dora and module.has_lora, "use_dora"),
        ("up_bias", config.lora_bias, "lora_bias"),
        ("tokens", bool(config.trainable_tokens), "trainable_token_indices"),
    ]
    for role, expected, setting in switches:
        if role in module.keys and not expected:
            raise AdapterError(
                f"{module.keys[role]} does not go with the config's {setting}. Is the config from another run?"
            )


def _check_promises(modules: list[SavedModule], config: AdapterConfig) -> None:
    if not any(module.has_lora for module in modules):
        raise AdapterError("it holds no tensors of LoRA. Was the model wrapped by PEFT when it was saved?")
    if config.trainable_tokens and not any("tokens" in module.keys for module in modules):
        raise AdapterError("the config has trainable_token_indices, but no tensor holds their rows. Save it again.")
    others = [kind for kind in kinds_of(modules, config) if kind != "activated LoRA"]
    if config.invocation and any("table_down" in module.keys for module in modules):
        others.append("LoRA on the embedding")
    if config.invocation and others:
        raise AdapterError(f"activated LoRA with {others[0]} is not supported: that would change the base's prefix.")
