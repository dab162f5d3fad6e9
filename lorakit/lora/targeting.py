"""Which modules a config puts LoRA on, by PEFT's rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import regex

from lorakit.base.checks import Checker
from lorakit.base.errors import AdapterError, first_line

ALL_LINEAR = "all-linear"
# `ensure_weight_tying` acts only if the config calls a table by one of these names.
_TABLE_NAMES = ("embed_tokens", "lm_head")

# The levels that torch.compile, FSDP and activation checkpointing add to names, at any depth.
_WRAPPER_LEVELS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")
_MATCH_SECONDS = 1.0
_ANY_LAYER_LIST = r"[^.]*"

_check = Checker(AdapterError)


def without_wrappers(name: str) -> str:
    for level in _WRAPPER_LEVELS:
        name = name.replace(level, "")
    return name


class Pattern:
    """A regex from a config. A stranger may have written it, so matching has a time limit."""

    def __init__(self, setting: str, text: str) -> None:
        self._setting = setting
        try:
            self._compiled = regex.compile(without_wrappers(text))
        except (regex.error, ValueError, RecursionError) as error:
            raise AdapterError(f"{setting} has a regex that is not valid ({first_line(error)}).") from None

    def fullmatch(self, module: str) -> regex.Match[str] | None:
        try:
            return self._compiled.fullmatch(module, timeout=_MATCH_SECONDS)
        except TimeoutError:
            raise AdapterError(f"{self._setting} has a regex that takes too long to match. Simplify it.") from None


# A regex for a module's whole name, or the last parts of names.
Selector: TypeAlias = Pattern | frozenset[str]


def names_a_table(selector: Selector) -> bool:
    if isinstance(selector, Pattern):
        return any(map(selector.fullmatch, _TABLE_NAMES))
    return any(name.rpartition(".")[2] in _TABLE_NAMES for name in selector)


@dataclass(frozen=True)
class Targeting:
    included: Selector  # empty for PEFT's default, and with `all_linear`
    all_linear: bool
    takes_defaults: bool
    excluded: Selector
    layers: frozenset[int]  # empty for all
    layer_patterns: tuple[Pattern, ...]  # each finds the index of a module's layer

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        targets = fields.get("target_modules")
        all_linear = isinstance(targets, str) and targets.lower() == ALL_LINEAR
        layers = _as_list(fields.get("layers_to_transform"))
        layer_lists = _as_list(fields.get("layers_pattern") or _ANY_LAYER_LIST)
        return cls(
            included=_selector("target_modules", None if all_linear else targets),
            all_linear=all_linear,
            takes_defaults=targets is None or not (targets or fields.get("target_parameters")),
            excluded=_selector("exclude_modules", fields.get("exclude_modules")),
            layers=frozenset(_check.whole("A layer in layers_to_transform", layer, -(2**31)) for layer in layers),
            layer_patterns=tuple(map(_layer_pattern, layer_lists)),
        )

    def setting_against(self, module: str, alias: str, is_table: bool) -> str | None:
        """The setting that keeps LoRA off this module, if one does. `alias` is its name in another layout."""
        if selects(self.excluded, module):
            return "exclude_modules"
        if self.all_linear:
            return "target_modules" if is_table else None
        if not (selects(self.included, module) or selects(self.included, alias)):
            return "target_modules"
        # The layers narrow only those targets that are given by the end of a name.
        if not self.layers or isinstance(self.included, Pattern) or module in self.included:
            return None
        return None if self._layer_of(module) in self.layers else "layers_to_transform"

    def _layer_of(self, module: str) -> int | None:
        for pattern in self.layer_patterns:
            match = pattern.fullmatch(module)
            if match:
                return int(match["layer"] or -1)
        return None


def selects(selector: Selector, module: str) -> bool:
    if isinstance(selector, Pattern):
        return selector.fullmatch(module) is not None
    while module and module not in selector:
        module = module.partition(".")[2]
    return bool(module)


def _selector(setting: str, value: object) -> Selector:
    if not value:
        return frozenset()
    if isinstance(value, str):
        return Pattern(setting, value)
    if not isinstance(value, list):
        raise _check.refuse(setting, "a list of names or a regex", value)
    return frozenset(without_wrappers(_check.text(f"A name in {setting}", name)) for name in value)


def _layer_pattern(layer_list: object) -> Pattern:
    name = _check.text("layers_pattern", layer_list)
    return Pattern("layers_pattern", rf"(?:.*?\.)??(?:{name})\.(?P<layer>\d+)\..*")


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
