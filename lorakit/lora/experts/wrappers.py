"""Tells which parameter each pair of PEFT's `target_parameters` is for, since its keys do not say.

PEFT wraps a module once for each of its targeted parameters. The first parameter's wrapper is the innermost, and
each one around it adds ".base_layer" to its name.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from lorakit.base.errors import AdapterError
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import Shapes
from lorakit.lora.keys import SavedModule, sort_keys

GATE_UP = "gate_up_proj"
DOWN = "down_proj"

_LEVEL = ".base_layer"


def unwrapped(name: str) -> str:
    return name.replace(_LEVEL, "")


def name_parameters(
    modules: list[SavedModule], shapes: Shapes, config: AdapterConfig, stacks_of: Callable[[str], Sequence[str]]
) -> None:
    """Sets `parameter` where it applies. `stacks_of` gives the names of a module's stacks, in their order."""
    by_holder = defaultdict(list)
    for module in modules:
        if "down" in module.keys:
            by_holder[unwrapped(module.name)].append(module)
    for holder, wrappers in by_holder.items():
        stacks = stacks_of(holder)
        if stacks:
            _name_stacks(holder, wrappers, stacks, shapes, config)
        elif wrappers[0].name == holder and config.targets_parameter(f"{holder}.weight"):
            wrappers[0].parameter = f"{holder}.weight"


def sort_without_base(shapes: Shapes, config: AdapterConfig) -> list[SavedModule]:
    """As `sort_keys`, with the parameters named as nearly all models have them."""
    modules = sort_keys(shapes, config)
    name_parameters(modules, shapes, config, partial(_usual_stacks, config))
    return modules


def _usual_stacks(config: AdapterConfig, holder: str) -> list[str]:
    if not holder.endswith("experts"):
        return []
    is_gated = config.targets_parameter(f"{holder}.{GATE_UP}")
    return [GATE_UP if is_gated else "up_proj", DOWN]


def _name_stacks(
    holder: str, wrappers: list[SavedModule], stacks: Sequence[str], shapes: Shapes, config: AdapterConfig
) -> None:
    targeted = [stack for stack in stacks if config.targets_parameter(f"{holder}.{stack}")]
    inner_first = sorted(wrappers, key=lambda module: len(module.name), reverse=True)
    expected = [holder + _LEVEL * depth for depth in reversed(range(len(targeted)))]
    if [module.name for module in inner_first] != expected:
        raise _mismatch(holder, inner_first, targeted, stacks)
    if targeted == [GATE_UP, DOWN] and _feeds(inner_first[1], inner_first[0], shapes):
        # torch moves a parameter to the end of its module's list when an earlier adapter lets go of it.
        targeted.reverse()
    for module, stack in zip(inner_first, targeted, strict=True):
        module.parameter = f"{holder}.{stack}"


def _feeds(gate_up: SavedModule, down: SavedModule, shapes: Shapes) -> bool:
    """Whether these are their widths, with A on either side. No widths fit both orders of two modules."""
    gate_up_widths = _widths(gate_up, shapes)
    first, second = _widths(down, shapes)
    return gate_up_widths in ((second, 2 * first), (2 * second, first))


def _widths(module: SavedModule, shapes: Shapes) -> tuple[int, int]:
    """Of A, and of B."""
    return shapes[module.keys["down"]][-1], shapes[module.keys["up"]][0]


def _mismatch(holder: str, wrappers: list[SavedModule], targeted: list[str], stacks: Sequence[str]) -> AdapterError:
    found = ", ".join(module.keys["down"] for module in wrappers[:3])
    named = " and ".join(targeted) or "none of them"
    return AdapterError(
        f"LoRA on {holder} can be for {' or '.join(stacks)}, and the config's target_parameters names {named}. "
        f"That does not go with its tensors ({found}), whose keys do not say what they are for. "
        "Is the config from another run, or does it target the experts' biases?"
    )
