"""Accounts for the tensors that cover a whole stack of experts, from shapes alone."""

from dataclasses import dataclass, field

from lorakit.base.errors import AdapterError
from lorakit.base.hub import label_of
from lorakit.lora.base import Base, Modules, Stack
from lorakit.lora.config import ANOTHER_BASE, ANOTHER_CONFIG, AdapterConfig
from lorakit.lora.experts.names import current_name, find_module
from lorakit.lora.experts.wrappers import name_parameters, unwrapped
from lorakit.lora.files import Shapes
from lorakit.lora.keys import Role, SavedModule

# Which side of an expert's matrix gets lora_A has changed twice.
_PEFT_THAT_CROSSED_ALL = (0, 19, 0)


@dataclass
class SavedStack:
    """What an adapter has for one stack: a pair, as "down" and "up", and a whole "weight" or "bias"."""

    stack: Stack
    keys: dict[Role, str] = field(default_factory=dict)
    scale: float = 0.0
    is_crossed: bool = False  # lora_A is on the side of the outputs


def split_stacks(
    modules: list[SavedModule], shapes: Shapes, config: AdapterConfig, base: Base
) -> tuple[list[SavedModule], list[SavedStack]]:
    """The modules that are each one target of the base, and the stacks in the base's order."""
    name_parameters(modules, shapes, config, lambda holder: list(_stacks_of(holder, base.modules)))
    ordinary = []
    saved: dict[str, SavedStack] = {}
    pairs = []
    for module in modules:
        stack, keys = _as_stack(module, base.modules)
        if stack is None:
            ordinary.append(_as_ordinary(module, base))
            continue
        entry = saved.setdefault(stack.name, SavedStack(stack))
        for role, key in keys.items():
            _check_role(entry, role, key, shapes)
            entry.keys[role] = key
        if module.has_lora:
            entry.scale = config.scale_of(module.pattern_name)
            pairs.append((entry, config.rank_of(module.pattern_name)))
    _settle_sides(pairs, shapes, config)
    return ordinary, sorted(saved.values(), key=lambda entry: entry.stack.sites[0])


def check_stacks(
    stacks: list[SavedStack], found: dict[str, SavedModule], config: AdapterConfig, modules: Modules
) -> None:
    """Against the adapter's ordinary modules, which are `found`, and against its config."""
    by_site = {site: entry for entry in stacks for site in entry.stack.sites}
    for name, module in found.items():
        if entry := by_site.get(modules.targets[name].site):
            other = next(iter(entry.keys.values()))
            raise AdapterError(f"{module.first_key} and {other} are of the same expert. Save one adapter alone.")
        is_router = bool(modules.stacks) and name.endswith((".gate", ".router"))
        if "up_bias" in module.keys and (is_router or modules.targets[name].stack):
            key = module.keys["up_bias"]
            raise AdapterError(f"{key} is lora_bias on an expert or a router, which is not supported.")
    if config.targeting is None:
        return
    roles = {entry.stack.name: entry.keys for entry in stacks}
    for holder, held in modules.stacks.items():
        for stack in held.values():
            own_roles = roles.get(stack.name, {})
            is_by_module = any(name in found for expert in stack.experts for name in expert)
            if config.names_as_saved(holder) and "weight" not in own_roles and not is_by_module:
                problem = f"modules_to_save includes {holder}, but no tensor holds {stack.name}."
                raise AdapterError(f"{problem} {ANOTHER_CONFIG}")
            if config.starts_random and config.targets_parameter(stack.name) and "down" not in own_roles:
                raise AdapterError(
                    f"the config targets {stack.name}, but it has no tensors for that parameter, and with "
                    f"init_lora_weights=false PEFT would give it random ones. {ANOTHER_CONFIG}"
                )


def find_stack(modules: Modules, saved_name: str) -> Stack | None:
    holder, _, parameter = current_name(unwrapped(saved_name)).rpartition(".")
    return _stacks_of(holder, modules).get(parameter)


def _stacks_of(saved_holder: str, modules: Modules) -> dict[str, Stack]:
    if not modules.stacks or saved_holder in modules.targets:
        return {}
    for leaf in modules.expert_leaves:
        if name := modules.find(f"{saved_holder}.0.{leaf}"):
            return modules.stacks.get(name.removesuffix(f".0.{leaf}"), {})
    return {}


def _as_stack(module: SavedModule, modules: Modules) -> tuple[Stack | None, dict[Role, str]]:
    if module.parameter:
        return find_stack(modules, module.parameter), module.keys
    if "parameter" in module.keys:
        role: Role = "bias" if module.name.endswith("_bias") else "weight"
        return find_stack(modules, module.name.removesuffix("_bias")), {role: module.keys["parameter"]}
    return None, {}


def _as_ordinary(module: SavedModule, base: Base) -> SavedModule:
    if "parameter" in module.keys:
        name = unwrapped(module.name)
        found = find_module(base.modules, name)
        if found is None or base.modules.targets[found].kind != "norm":
            raise AdapterError(
                f"the tensor {module.first_key} is a parameter that lorakit cannot change in ",
                label_of(base.name),
                ". Leave its module out of modules_to_save, or merge the adapter with PEFT.",
            )
        return SavedModule(name, {"weight": module.keys["parameter"]})
    if module.parameter and (found := find_module(base.modules, module.name)):
        target = base.modules.targets[found]
        if target.kind != "linear" or target.transposed:
            raise AdapterError(
                f"target_parameters names {module.parameter}, which is supported only for experts, routers "
                "and plain linear layers. Train with its module in target_modules."
            )
    return module


def _check_role(entry: SavedStack, role: Role, key: str, shapes: Shapes) -> None:
    stack = entry.stack
    if role in entry.keys:
        raise AdapterError(f"{key} and {entry.keys[role]} are the same weight. Save one adapter alone.")
    if role in ("down", "up"):
        return
    if role != "weight" and not (role == "bias" and stack.has_bias):
        raise AdapterError(f"the tensor {key} has no counterpart in the base model. {ANOTHER_BASE}")
    needed = stack.shape if role == "weight" else [len(stack.experts), stack.rows]
    if shapes[key] != needed:
        raise AdapterError(f"the tensor {key} has shape {shapes[key]}, but {needed} is needed. {ANOTHER_BASE}")


def _settle_sides(pairs: list[tuple[SavedStack, int]], shapes: Shapes, config: AdapterConfig) -> None:
    """Each pair comes with its rank."""
    if not pairs:
        return
    is_crossed = _is_crossed([entry for entry, _ in pairs], shapes, config.peft_version)
    for entry, rank in pairs:
        entry.is_crossed = is_crossed
        _check_pair(entry, rank, shapes)


def _is_crossed(entries: list[SavedStack], shapes: Shapes, peft_version: tuple[int, ...] | None) -> bool:
    """A square matrix fits both ways, so the adapter's other pairs decide, or else PEFT's version."""
    if peft_version is not None and peft_version > _PEFT_THAT_CROSSED_ALL:
        return False
    for entry in entries:
        if entry.stack.rows != entry.stack.columns:
            return shapes[entry.keys["down"]][-1] == entry.stack.rows
    if peft_version is not None:
        # Earlier ones took every stack to be [experts, inputs, outputs].
        return peft_version == _PEFT_THAT_CROSSED_ALL or not entries[0].stack.transposed
    # PEFT noted no version before 0.18, which is before transformers had the present names.
    key = entries[0].keys["down"]
    if ".experts." not in key:
        raise AdapterError(
            f"{key} is for square matrices, which PEFT transposed before version 0.19.1, "
            "and the config does not say which version wrote it. Add peft_version to the config."
        )
    return False


def _check_pair(entry: SavedStack, rank: int, shapes: Shapes) -> None:
    stack = entry.stack
    experts = len(stack.experts)
    down_width, up_width = (stack.rows, stack.columns) if entry.is_crossed else (stack.columns, stack.rows)
    expected: list[tuple[Role, list[int], int]] = [
        ("down", [experts * rank, down_width], 1),
        ("up", [up_width, experts * rank], 0),
    ]
    for role, needed, width_axis in expected:
        key = entry.keys[role]
        shape = shapes[key]
        if shape != needed:
            has_right_width = len(shape) == 2 and shape[width_axis] == needed[width_axis]
            raise AdapterError(
                f"the tensor {key} has shape {shape}, but {needed} is needed for {stack.name}, with {experts} "
                f"experts at rank {rank}. {ANOTHER_CONFIG if has_right_width else ANOTHER_BASE}"
            )
