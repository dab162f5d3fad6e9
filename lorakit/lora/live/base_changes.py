"""Finds the weights of a live model's base that are no longer the engine's.

A write through `.data` leaves no mark on a tensor, so only its content can tell. Comparing that with the engine's
packed copy is slow, so it is done only when a hash matches neither the base's file nor what was last found equal.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice

import torch

from lorakit.lora.base import BARE_MATRIX, BARE_MATRIX_AS_MODULE, Base, Target
from lorakit.lora.experts.fit import find_stack
from lorakit.lora.fingerprint import Fingerprint, in_parts, is_rounded_from
from lorakit.lora.keys import PEFT_PREFIX, ROUTER_VECTORS
from lorakit.lora.targeting import without_wrappers

_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# How far apart bfloat16 and float16 can put one number.
_RELATIVE_ROUNDING = 2**-7
_LEAST_ROUNDING = 2**-23


class BaseChanges:
    """Lasts as long as its engine."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._equal: dict[tuple[str, str], Fingerprint] = {}  # by module and role, of what was last found equal

    def find(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Which of the base's entries in a live model's state dict have changed.

        The embedding, the head, norms and biases are read whole. So is any other matrix that is trainable, or that
        torch has seen written to. Of the rest only the first row is read, which a merge or another base would change.
        """
        modules = self._base.modules
        changed = {}
        tables = {}
        equal_tables: dict[int, Fingerprint] = {}  # tied tables are read once
        for key, name, role in self._base_weights(state):
            tensor = state[key]
            is_table = role == "weight" and name in (modules.embedding, modules.head)
            if is_table:
                tensor = tables[key] = gathered(tensor)
            elif not _is_plain(tensor):
                continue  # quantised, sharded or offloaded
            if self._has_changed(name, role, tensor, is_table, equal_tables):
                changed[key] = tensor
        if modules.stacks:
            changed |= {key: tensor for key, tensor in state.items() if self._is_changed_stack(key, tensor)}
        # One table alone would be taken for both, if the engine's base ties them.
        return changed | tables if changed.keys() & tables.keys() else changed

    def _base_weights(self, state: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str, str]]:
        for key in state:
            saved_name, role = _module_and_role(key)
            if role in ROUTER_VECTORS:
                saved_name = f"{saved_name}.{role}"
                role = "weight"
            name = self._base.modules.find(saved_name) if role in ("weight", "bias") else None
            if name:
                yield key, name, role

    def _is_changed_stack(self, key: str, tensor: torch.Tensor) -> bool:
        holder, leaf = _module_and_role(key)
        if leaf in ("weight", "bias") or not _is_plain(tensor):
            return False
        stack = find_stack(self._base.modules, f"{holder}.{leaf.removesuffix('_bias')}")
        if stack is None:
            return False
        is_bias = leaf.endswith("_bias")
        if list(tensor.shape) != ([len(stack.experts), stack.rows] if is_bias else stack.shape):
            return False  # of another base, which the adapter's own shapes will show
        parts = stack.split(tensor)
        if not (is_bias or tensor.requires_grad or tensor._version):
            parts = islice(parts, 1)
        role = "bias" if is_bias else "weight"
        return any(self._has_changed(name, role, part, False, {}) for name, _, part in parts)

    def _has_changed(
        self, name: str, role: str, tensor: torch.Tensor, is_table: bool, equal_tables: dict[int, Fingerprint]
    ) -> bool:
        target = self._base.modules.targets[name]
        if target.kind == "fixed" and role == "weight":
            return tensor.requires_grad  # the engine keeps no copy to compare with
        if target.is_quantized and role == "weight" and not tensor.requires_grad:
            return False  # a full model differs in every row, and gets a warning for that
        if tensor.shape != _shape_of(target, role):
            # Only the tables can be resized. Any other matrix is packed, as bitsandbytes may do in any type.
            return is_table or role == "bias"

        values = tensor.detach()
        if target.transposed and role == "weight":
            values = values.T
        if values.ndim == 2 and not (is_table or tensor.requires_grad or tensor._version):
            values = values[:1]
        fingerprint = equal_tables.get(id(tensor)) or Fingerprint.of(values)
        is_known = self._equal.get((name, role)) == fingerprint
        is_twin_of_equal = self._base.modules.tied and id(tensor) in equal_tables
        if not (is_known or is_twin_of_equal or self._equals_base(values, target, role)):
            return True
        self._equal[name, role] = fingerprint
        if is_table:
            equal_tables[id(tensor)] = fingerprint
        return False

    def _equals_base(self, values: torch.Tensor, target: Target, role: str) -> bool:
        if role == "bias":
            return target.bias is not None and is_rounded_from(values, target.bias)
        if target.kind == "norm":
            return is_rounded_from(values, target.weight(0, target.rows))
        if target.fingerprint and target.fingerprint.matches(values):
            return True
        first = 0
        for rows in in_parts(values):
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
            return torch.allclose(rows.float(), base_rows, rtol=_RELATIVE_ROUNDING, atol=_LEAST_ROUNDING)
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
