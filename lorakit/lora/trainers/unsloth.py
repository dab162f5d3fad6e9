"""Until September 2026, Unsloth trained LoRA on experts with lora_B's columns in an order of its own.

PEFT's columns go through the experts for each rank, and those went through the ranks for each expert. The shapes are
the same, so read in the wrong order such an adapter loads, and is noise. Later versions state the order in the config.
"""

from collections.abc import Mapping
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.lora.config import parse_config
from lorakit.lora.experts.wrappers import sort_without_base
from lorakit.lora.files import Tensors, shapes_of

_LAYOUT = "lora_B_layout"
_DETAILS = "unsloth_fused_expert_lora"
_AS_PEFT = "rank_major"
_BY_EXPERT = "grouped_by_expert"


def may_be_reordered(fields: Mapping[str, Any]) -> bool:
    if not fields.get("target_parameters"):
        return False
    stated = _stated_layouts(fields).values()
    if stated:
        return any(layout != _AS_PEFT for layout in stated)
    return bool(_mapping(fields, "auto_mapping").get("unsloth_fixed"))


def peft_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != _DETAILS} | {_LAYOUT: _AS_PEFT}


def peft_tensors(tensors: Tensors, fields: Mapping[str, Any]) -> Tensors:
    """`fields` are those that were saved."""
    config = parse_config(fields, allow_unknown_fields=True)
    layouts = _stated_layouts(fields)
    reordered = dict(tensors)
    for module in sort_without_base(shapes_of(tensors), config):
        if module.parameter is None:
            continue
        key = module.keys["up"]
        up = tensors[key]
        rank = config.rank_of(module.parameter)
        if up.ndim != 2 or up.shape[1] % rank:
            continue  # which is refused when its shape is checked
        has_one_order = rank in (1, up.shape[1])
        leaf = module.parameter.rpartition(".")[2]
        if not has_one_order and _is_by_expert(layouts.get(leaf, layouts.get(None))):
            reordered[key] = up.view(len(up), -1, rank).mT.flatten(1)
    return reordered


def _stated_layouts(fields: Mapping[str, Any]) -> dict[str | None, object]:
    """By the parameter's own name, and under None for all others."""
    parameters = _mapping(_mapping(fields, _DETAILS), "parameters")
    layouts: dict[str | None, object] = {name: _mapping(parameters, name).get(_LAYOUT) for name in parameters}
    layouts[None] = fields.get(_LAYOUT)
    return {name: layout for name, layout in layouts.items() if layout is not None}


def _is_by_expert(layout: object) -> bool:
    if layout is None:
        raise AdapterError(
            "Unsloth trained it on experts, and its config does not say in which order lora_B has them. "
            f'If that was with unsloth_zoo before 2026.9.6, add "{_LAYOUT}": "{_BY_EXPERT}" to the config. '
            f'To read it as PEFT does, give "{_AS_PEFT}".'
        )
    if layout not in (_AS_PEFT, _BY_EXPERT):
        raise AdapterError(f"the config's {_LAYOUT} must be {_AS_PEFT!r} or {_BY_EXPERT!r}.")
    return layout == _BY_EXPERT


def _mapping(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}
