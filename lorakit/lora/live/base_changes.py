"""Finds the weights of a live model's base that are no longer the engine's.

A write through `.data` leaves no mark on a tensor, so only its content can tell, and each load reads all of it.
Comparing that with the engine's copy is slow, so it is done only when its checksum is not that of the last time.
"""

from collections.abc import Mapping
from functools import lru_cache

import torch

from lorakit.base.errors import AdapterError
from lorakit.lora.base import BARE_MATRIX, BARE_MATRIX_AS_MODULE, Base, Stack, Target, plain_name
from lorakit.lora.experts.fit import find_stack
from lorakit.lora.fingerprint import is_rounded_from, is_within_rounding
from lorakit.lora.keys import PEFT_PREFIX, ROUTER_VECTORS
from lorakit.lora.live.checksum import checksum
from lorakit.lora.targeting import without_wrappers

_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The engine may open a file for each run of rows, so runs are long.
_ELEMENTS_AT_ONCE = 2**21


class BaseChanges:
    """Lasts as long as its engine."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._equal: dict[str, object] = {}  # by key, the checksum of what was last found equal

    def find(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Which of the base's entries in a live model's state dict have changed."""
        changed = {}
        tables = {}
        checksums: dict[int, object] = {}  # tied tables are read once
        for key, entry in state.items():
            tensor = gathered(entry)
            if self._is_table(key):
                tables[key] = tensor
            elif not _is_plain(tensor):
                continue  # quantised or offloaded
            if id(entry) not in checksums:
                checksums[id(entry)] = checksum(tensor)
            if self._equal.get(key) == checksums[id(entry)]:
                continue
            if self._has_changed(key, tensor.detach(), entry.requires_grad):
                changed[key] = tensor
            else:
                self._equal[key] = checksums[id(entry)]
        # One table alone would be taken for both, if the engine's base ties them.
        return changed | tables if changed.keys() & tables.keys() else changed

    def _is_table(self, key: str) -> bool:
        modules = self._base.modules
        module, leaf = _module_and_role(key)
        return leaf == "weight" and modules.find(module) in (modules.embedding, modules.head)

    def _has_changed(self, key: str, values: torch.Tensor, is_trainable: bool) -> bool:
        modules = self._base.modules
        module, leaf = _module_and_role(key)
        path = f"{module}.{leaf}"
        stack = find_stack(modules, path.removesuffix("_bias")) if leaf not in ("weight", "bias") else None
        if stack:
            return self._has_stack_changed(stack, values, "bias" if leaf.endswith("_bias") else "weight", is_trainable)
        if leaf in ROUTER_VECTORS:
            module, leaf = path, "weight"

        # bitsandbytes keeps its scales below the weight's own key.
        name = modules.find(module.removesuffix(".weight"))
        target = modules.targets[name] if name else None
        is_adaptable = target is not None and (leaf == "bias" or (leaf == "weight" and target.kind != "fixed"))
        if target is not None and target.is_quantized and not is_adaptable:
            return False  # such as its scales
        if target is None or not is_adaptable:
            if not modules.is_unused(module) and self._has_fixed_changed(path, values, is_trainable):
                raise AdapterError(
                    f"The live model's {path} is not that of the engine's base, and no adapter can change it. "
                    "Freeze it, or save the changed base with save_pretrained and open the engine on that."
                )
            return False
        if values.shape != _shape_of(target, leaf):
            # Only the tables can be resized. Any other matrix is packed, as bitsandbytes may do in any type.
            return self._is_table(key) or leaf == "bias"
        return not self._equals_target(values, target, leaf, is_trainable)

    def _has_stack_changed(self, stack: Stack, values: torch.Tensor, role: str, is_trainable: bool) -> bool:
        if list(values.shape) != ([len(stack.experts), stack.rows] if role == "bias" else stack.shape):
            return False  # of another base, which the adapter's own shapes will show
        return not all(self._equals_target(part, target, role, is_trainable) for _, target, part in stack.split(values))

    def _has_fixed_changed(self, path: str, values: torch.Tensor, is_trainable: bool) -> bool:
        """For what no adapter can change, such as a convolution."""
        stored = self._base.read_tensor(plain_name(path))
        if stored is None or stored.shape != values.shape:
            return is_trainable
        # A trainer may load a model in one type and then widen some of its parameters.
        if any(is_rounded_from(values, stored.to(dtype)) for dtype in _PLAIN_TYPES):
            return False
        return stored.dtype != self._base.dtype or not self._equals_rows(values.cpu(), stored.to("cpu", torch.float32))

    def _equals_target(self, values: torch.Tensor, target: Target, role: str, is_trainable: bool) -> bool:
        if role == "bias":
            return target.bias is not None and is_rounded_from(values, target.bias)
        if target.is_quantized and not is_trainable:
            return True  # a full model differs in every row, and gets a warning for that
        if target.kind == "norm":
            return is_rounded_from(values, target.weight(0, target.rows))
        if target.transposed:
            values = values.T
        if target.fingerprint and target.fingerprint.matches(values):
            return True
        first = 0
        for rows in values.split(max(1, _ELEMENTS_AT_ONCE // target.columns)):
            if not self._equals_rows(rows.cpu(), target.weight(first, first + len(rows))):
                return False
            first += len(rows)
        return True

    def _equals_rows(self, rows: torch.Tensor, base_rows: torch.Tensor) -> bool:
        """The trainer and the engine may each have rounded the same file to a type of their own."""
        dtype = self._base.dtype
        if is_rounded_from(rows, base_rows):
            return True
        if rows.dtype != dtype and rows.dtype.itemsize == dtype.itemsize:
            return is_within_rounding(rows.float(), base_rows)
        return is_rounded_from(base_rows.to(dtype), rows)


@lru_cache(maxsize=8192)  # each load has the same keys
def _module_and_role(key: str) -> tuple[str, str]:
    plain = without_wrappers(key).replace(BARE_MATRIX, BARE_MATRIX_AS_MODULE)
    module, _, role = plain.removeprefix(PEFT_PREFIX).rpartition(".")
    return module.removesuffix(".base_layer").removesuffix(".token_adapter"), role


def _shape_of(target: Target, role: str) -> tuple[int, ...]:
    if role == "bias" or target.kind == "norm":
        return (target.rows,)
    return (target.columns, target.rows) if target.transposed else (target.rows, target.columns)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in _PLAIN_TYPES and not tensor.is_meta


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """FSDP2 leaves each rank a part."""
    gather = getattr(tensor, "full_tensor", None)
    return gather() if gather else tensor
