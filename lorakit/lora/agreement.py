"""Refuses an adapter whose config and tensors disagree, where PEFT would fail or leave tensors out."""

from collections.abc import Mapping
from dataclasses import replace

from lorakit.base.errors import AdapterError
from lorakit.lora.base import Base
from lorakit.lora.config import ANOTHER_CONFIG, AdapterConfig
from lorakit.lora.keys import SavedModule
from lorakit.lora.targeting import Pattern, Targeting, names_a_table

# An adapter's modules, by the base's names for them.
Found = Mapping[str, SavedModule]


def check_agreement(found: Found, config: AdapterConfig, base: Base, generates: bool) -> None:
    """The model of an adapter that never `generates` has no language model's head, whatever its config names."""
    if config.targeting is None:
        return
    targeting = _with_default_targets(config.targeting, base)
    targets = [name for name in base.modules.targets if generates or name != base.modules.head]
    # An expert is no module of transformers', so no name in the config can mean it unless the adapter has it as one.
    targets = [name for name in targets if name in found or not base.modules.targets[name].stack]
    of_text = [name for name in targets if base.modules.targets[name].site not in base.modules.image_sites]
    if {module.name for module in found.values()} <= set(of_text):
        # These are the names of the language model alone, so its config cannot mean a tower.
        targets = of_text
    _check_lora_is_targeted(found, targeting, config, base)
    _check_saved_modules(found, targets, config, base)
    _check_whole_weights_are_not_targeted(found, targeting, config, base)
    _check_trainable_tokens(found, config, base)
    if generates and config.keeps_tables_tied and base.modules.tied:
        _check_head_follows_embedding(found, targeting, config, base)
    # In a vision model our names are not those that the config was written for.
    if config.starts_random and not base.modules.image_sites:
        _check_targets_have_lora(found, targets, targeting, config, base)


def _with_default_targets(targeting: Targeting, base: Base) -> Targeting:
    if not targeting.takes_defaults:
        return targeting
    # PEFT takes seconds to import, and a config that it saved always names its targets.
    from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

    defaults = DEFAULT_TARGETS.get(base.model_type, ())
    included = Pattern("target_modules", defaults) if isinstance(defaults, str) else frozenset(defaults)
    return replace(targeting, included=included)


def _check_lora_is_targeted(found: Found, targeting: Targeting, config: AdapterConfig, base: Base) -> None:
    shares_lora = config.keeps_tables_tied and base.modules.tied and names_a_table(targeting.included)
    for name, module in found.items():
        is_table = _is_table(name, base)
        follows_its_twin = is_table and shares_lora
        if not module.has_lora or module.is_tinker_head or follows_its_twin:
            continue
        setting = None if module.parameter else targeting.setting_against(module.name, name, is_table)
        if setting is None and config.names_as_saved(module.name):
            setting = "modules_to_save"
        if setting:
            raise AdapterError(
                f"it has LoRA tensors for {module.name}, but the config's {setting} leaves that module out, "
                f"so PEFT would ignore them. {ANOTHER_CONFIG}"
            )


def _check_saved_modules(found: Found, targets: list[str], config: AdapterConfig, base: Base) -> None:
    if not config.saved_modules:
        return
    for name in targets:
        target = base.modules.targets[name]
        if not config.names_as_saved(name):
            continue
        roles = found[name].keys if name in found else {}
        if "weight" not in roles:
            raise AdapterError(f"modules_to_save includes {name}, but no tensor holds its weight. {ANOTHER_CONFIG}")
        if target.bias is not None and "bias" not in roles:
            raise AdapterError(f"modules_to_save includes {name}, but no tensor holds its bias. {ANOTHER_CONFIG}")


def _check_whole_weights_are_not_targeted(
    found: Found, targeting: Targeting, config: AdapterConfig, base: Base
) -> None:
    """PEFT moves a target's own weight to `base_layer`, and then passes over a tensor under its former name."""
    for name, module in found.items():
        key = module.keys.get("weight")
        if key is None or module.has_lora or ".base_layer." in key or config.saves_whole(module.name):
            continue
        takes_lora = base.modules.targets[name].kind in ("linear", "embedding")
        if takes_lora and targeting.setting_against(module.name, module.name, _is_table(name, base)) is None:
            raise AdapterError(
                f"it has a whole weight for {module.name}, but the config has that module in target_modules "
                f"and not in modules_to_save, so PEFT would ignore the weight. {ANOTHER_CONFIG}"
            )


def _check_trainable_tokens(found: Found, config: AdapterConfig, base: Base) -> None:
    holders = [module.name for module in found.values() if "tokens" in module.keys]
    if base.tied_head and holders:
        holders.append(base.tied_head)
    for table in filter(None, config.trainable_tokens):
        if not any(holder.endswith(table) for holder in holders):
            raise AdapterError(f"trainable_token_indices names {table}, but no tensor holds its rows. {ANOTHER_CONFIG}")


def _check_head_follows_embedding(found: Found, targeting: Targeting, config: AdapterConfig, base: Base) -> None:
    embedding = found.get(base.modules.embedding)
    if embedding is None:
        return
    head = found.get(base.modules.head, SavedModule(base.modules.head))
    if names_a_table(frozenset(config.saved_modules)):
        lacks_tensors = config.names_as_saved(embedding.name) and "weight" not in head.keys
    else:
        lacks_tensors = names_a_table(targeting.included) and embedding.has_lora and not head.has_lora
    if lacks_tensors:
        raise AdapterError(f"ensure_weight_tying is set, but it has no tensors for {head.name}. {ANOTHER_CONFIG}")


def _check_targets_have_lora(
    found: Found, targets: list[str], targeting: Targeting, config: AdapterConfig, base: Base
) -> None:
    """A target without tensors keeps its first values in PEFT. Those change nothing, unless they are random."""
    for name in targets:
        target = base.modules.targets[name]
        has_lora = name in found and found[name].has_lora
        if has_lora or target.kind not in ("linear", "embedding") or config.names_as_saved(name):
            continue
        is_target = targeting.setting_against(name, name, _is_table(name, base)) is None
        if is_target or config.targets_parameter(f"{name}.weight"):
            raise AdapterError(
                f"the config targets {name}, but it has no tensors for that module, and with "
                f"init_lora_weights=false PEFT would give it random ones. {ANOTHER_CONFIG}"
            )


def _is_table(name: str, base: Base) -> bool:
    return name in (base.modules.embedding, base.modules.head)
