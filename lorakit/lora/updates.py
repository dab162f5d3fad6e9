"""From an adapter's tensors to what a backend does at each site, and to a digest of just that."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from lorakit.backends.protocol import LoraPair, Replacement, Update
from lorakit.base.errors import AdapterError, warn
from lorakit.base.events import TaskName
from lorakit.lora.base import Base, Target
from lorakit.lora.config import AdapterConfig
from lorakit.lora.experts.fit import SavedStack
from lorakit.lora.experts.pairs import by_expert
from lorakit.lora.experts.scales import move_scales_to_experts
from lorakit.lora.files import Tensors, shapes_of
from lorakit.lora.fit import Fit, fit_to_base
from lorakit.lora.keys import Role, kinds_of

# For each type: an integer type of its width, a mask without the sign bit, and the bits of infinity.
_FLOAT_BITS = {
    torch.bfloat16: (torch.int16, 0x7FFF, 0x7F80),
    torch.float16: (torch.int16, 0x7FFF, 0x7C00),
    torch.float32: (torch.int32, 0x7FFF_FFFF, 0x7F80_0000),
    torch.float64: (torch.int64, 2**63 - 1, 0x7FF << 52),
}
# A vocabulary's worth of float32 rows at once would be hundreds of megabytes.
_ROWS_AT_ONCE = 4096
# Each holds one value for each of a module's outputs.
_OUTPUT_VECTORS: tuple[Role, ...] = ("magnitude", "bias", "up_bias")


@dataclass(frozen=True)
class AdapterContent:
    updates: dict[int, Update]  # by site
    identity: list[bytes | memoryview]  # everything that decides the updates, and nothing else
    vocabulary_size: int
    kinds: tuple[str, ...]  # beyond plain LoRA
    sees_images: bool
    tasks: frozenset[TaskName]
    classifier_head: dict[Role, torch.Tensor]  # its weight and any bias, or nothing

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.identity:
            digest.update(piece)
        return digest.digest()


def build_content(tensors: Tensors, config: AdapterConfig, base: Base) -> AdapterContent:
    fit = fit_to_base(shapes_of(tensors), config, base)
    updates: dict[int, Update] = defaultdict(Update)
    identity: list[bytes | memoryview] = [repr((fit.vocabulary_size, config.invocation)).encode()]
    ignored = []
    for name, module in fit.modules.items():
        target = base.modules.targets[name]
        saved = {role: tensors[key] for role, key in sorted(module.keys.items())}
        if target.is_bypassed and module.has_lora:
            if saved["up"].any():
                ignored.append(name)
            saved = {role: tensor for role, tensor in saved.items() if role in ("weight", "bias")}
        scale = config.scale_of(module.pattern_name) if module.has_lora else 0.0
        token_ids = config.tokens_of(module.name) if "tokens" in saved else ()
        identity += _checked_identity((name, scale, token_ids), module.keys, tensors)
        _AdaptedModule(target, saved, scale, token_ids, base.dtype).add_to(updates[target.site])
    for stack in fit.stacks:
        identity += _checked_identity((stack.stack.name, stack.scale, stack.is_crossed), stack.keys, tensors)
        _add_stack(stack, tensors, base.dtype, updates)
    _check_tied_tables(tensors, fit, config, base)

    classifier_head = {}
    if fit.classifier_head:
        for role, key in sorted(fit.classifier_head.keys.items()):
            classifier_head[role] = tensors[key]
            identity.append(repr(("classifier", role, tensors[key].dtype)).encode())
            identity.append(checked_bits(key, tensors[key]).data)

    used = {site: update for site, update in updates.items() if not _is_empty(update)}
    if ignored:
        _report_ignored(ignored, has_effect=bool(used or classifier_head))
    kinds = _kinds(fit, used, config, base)
    for name in fit.modules:
        target = base.modules.targets[name]
        if target.scaled and target.site in used:
            move_scales_to_experts(name, target, used)
    sees_images = not base.modules.image_sites.isdisjoint(used)
    if config.invocation and len(kinds) > 1:
        raise AdapterError(
            "activated LoRA with changed base weights is not supported: that would change the base's prefix."
        )
    if config.invocation and sees_images:
        raise AdapterError("activated LoRA on a vision tower is not supported: an image has no invocation.")
    return AdapterContent(used, identity, fit.vocabulary_size, tuple(kinds), sees_images, fit.tasks, classifier_head)


def _report_ignored(modules: list[str], has_effect: bool) -> None:
    cause = f"the model reads the weight of {modules[0]} without calling that module, so PEFT ignores its LoRA too"
    if not has_effect:
        raise AdapterError(f"it does nothing: {cause}. Train it on other modules.")
    warn(f"An adapter's LoRA has no effect on {len(modules)} of its modules: {cause}.")


def _checked_identity(facts: tuple[object, ...], keys: dict[Role, str], tensors: Tensors) -> list[bytes | memoryview]:
    bits = {role: checked_bits(key, tensors[key]) for role, key in sorted(keys.items())}
    layout = [(role, tensors[keys[role]].dtype, array.shape) for role, array in bits.items()]
    return [repr((*facts, layout)).encode(), *(array.data for array in bits.values())]


def _add_stack(saved: SavedStack, tensors: Tensors, dtype: torch.dtype, updates: dict[int, Update]) -> None:
    stack = saved.stack
    for role in saved.keys.keys() & {"weight", "bias"}:
        for _, target, part in stack.split(tensors[saved.keys[role]]):
            _AdaptedModule(target, {role: part}, 0.0, (), dtype).add_to(updates[target.site])
    if "down" in saved.keys:
        pair = tensors[saved.keys["down"]], tensors[saved.keys["up"]]
        downs, ups = by_expert(*pair, len(stack.experts), saved.is_crossed)
        for site, down, up in zip(stack.sites, downs, ups, strict=True):
            updates[site].pairs.append(LoraPair(down, up, 0, saved.scale))


def checked_bits(key: str, tensor: torch.Tensor) -> np.ndarray:
    """Checks on the bits, which is several times as fast as torch's isfinite on a small tensor."""
    if tensor.dtype not in _FLOAT_BITS:
        raise AdapterError(f"the tensor {key} is {tensor.dtype}. Save it in float32, float16 or bfloat16.")
    integer_type, without_sign, infinity = _FLOAT_BITS[tensor.dtype]
    bits: np.ndarray = tensor.view(integer_type).numpy()
    if bits.size and (bits & without_sign).max() >= infinity:
        raise AdapterError(f"the tensor {key} holds NaN or infinity. Training diverged: use an earlier checkpoint.")
    return bits


def _check_tied_tables(tensors: Tensors, fit: Fit, config: AdapterConfig, base: Base) -> None:
    """Unless the config gives one of them a copy of its own, PEFT loads both tables into the same weight."""
    names = base.modules.embedding, base.modules.head
    if config.targeting is None or not base.modules.tied or any(map(config.saves_whole, names)):
        return
    keys = [fit.modules[name].keys.get("weight") for name in names if name in fit.modules]
    saved = [tensors[key] for key in keys if key]
    if len(saved) == 2 and not torch.equal(*saved):
        raise AdapterError(
            f"{keys[0]} and {keys[1]} differ, but the base ties them and modules_to_save names neither, "
            "so PEFT would keep only one. If they were trained apart, add both to modules_to_save."
        )


def _kinds(fit: Fit, updates: dict[int, Update], config: AdapterConfig, base: Base) -> list[str]:
    """Those that the keys show, and one for saved weights that the config does not announce."""
    kinds = kinds_of(list(fit.modules.values()), config)
    if "saved biases" not in kinds and any("bias" in stack.keys for stack in fit.stacks):
        kinds.append("saved biases")
    is_resized = fit.vocabulary_size != base.modules.vocabulary_size
    replaces = any(update.replacement or update.norm is not None for update in updates.values())
    is_announced = "modules_to_save" in kinds or "trainable tokens" in kinds
    if (is_resized or replaces) and not is_announced:
        kinds.append("changed base weights")
    return kinds


def _is_empty(update: Update) -> bool:
    return not (update.pairs or update.replacement or update.gain_and_shift or update.norm is not None)


@dataclass(frozen=True)
class _AdaptedModule:
    target: Target
    saved: dict[Role, torch.Tensor]
    scale: float
    token_ids: tuple[int, ...]
    dtype: torch.dtype

    def add_to(self, update: Update) -> None:
        """The modules of a fused projection come in order, and each extends what those before it left."""
        target = self.target
        saved = self.saved
        if target.kind == "norm":
            if "weight" in saved:
                update.norm = saved["weight"].float() + target.norm_offset
        elif "weight" in saved or "tokens" in saved:
            update.replacement = _join(update.replacement, self._replacement())
        if "down" in saved:
            update.pairs.append(LoraPair(saved["down"], saved["up"], target.first_row, self.scale))
        if "table_down" in saved:
            by_token = saved["table_down"].T.contiguous()
            update.pairs.append(LoraPair(by_token, saved["table_up"], 0, self.scale))
        if any(role in saved for role in _OUTPUT_VECTORS):
            self._extend_gain_and_shift(update)

    def _extend_gain_and_shift(self, update: Update) -> None:
        gain, shift = update.gain_and_shift or (torch.ones(0), torch.zeros(0))
        gap = (0, self.target.first_row - len(gain))
        gain = functional.pad(gain, gap, value=1.0)
        shift = functional.pad(shift, gap)
        own_gain, own_shift = self._gain_and_shift()
        update.gain_and_shift = torch.cat([gain, own_gain]), torch.cat([shift, own_shift])

    def _base_bias(self, size: int) -> torch.Tensor:
        """As the backend adds it. Added tokens have none."""
        bias = torch.zeros(0) if self.target.bias is None else self.target.bias.float()
        return functional.pad(bias, (0, size - len(bias)))

    def _gain_and_shift(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The site's output has the base's bias in it, which DoRA must not scale and a saved bias replaces."""
        saved = self.saved
        size = next(len(saved[role]) for role in _OUTPUT_VECTORS if role in saved)
        gain = torch.ones(size)
        if "magnitude" in saved:
            gain = saved["magnitude"].float() / self._merged_norms()
        if not gain.isfinite().all():
            raise AdapterError("DoRA divides by the norm of a weight row that is zero. PEFT gives NaN for it too.")
        base_bias = self._base_bias(size)
        shift = saved.get("bias", base_bias).float() - gain * base_bias
        if "up_bias" in saved:
            shift = shift + self.scale * saved["up_bias"].float()
        return gain, shift

    def _merged_norms(self) -> torch.Tensor:
        """The norm of W + scale * B @ A for each output: a row of a projection, or a column of an embedding."""
        if self.target.kind == "embedding":
            parts = self._merged_in_parts(self.saved["table_down"].T, self.saved["table_up"].T)
            return torch.stack([part.square().sum(0) for part in parts]).sum(0).sqrt()
        parts = self._merged_in_parts(self.saved["up"], self.saved["down"])
        return torch.cat([part.square().sum(1) for part in parts]).sqrt()

    def _merged_in_parts(self, left: torch.Tensor, right: torch.Tensor) -> Iterator[torch.Tensor]:
        for first, rows in self._weight_in_parts():
            yield rows + self.scale * left[first : first + len(rows)].float() @ right.float()

    def _weight_in_parts(self) -> Iterator[tuple[int, torch.Tensor]]:
        """The module's weight under this adapter, before its LoRA. Each part comes with its first row's index."""
        saved = self.saved.get("weight")
        if saved is not None and self.target.transposed:
            saved = saved.T
        count = self.target.rows if saved is None else len(saved)
        for first in range(0, count, _ROWS_AT_ONCE):
            stop = min(count, first + _ROWS_AT_ONCE)
            yield first, self.target.weight(first, stop) if saved is None else saved[first:stop].float()

    def _replacement(self) -> Replacement | None:
        """Only the rows that differ from the base's. A table saved for a few added tokens costs those few."""
        trained = torch.tensor(self.token_ids, dtype=torch.long)
        parts = list(self._changed_rows(trained)) if "weight" in self.saved else []
        if "tokens" in self.saved:
            parts.append((trained, self.saved["tokens"].to(self.dtype)))
        ascending, order = torch.cat([indices for indices, _ in parts]).sort()
        if len(ascending) == 0:
            return None
        rows = torch.cat([rows for _, rows in parts])[order]
        bias = None
        if self.target.bias is not None:
            bias = self._base_bias(int(ascending[-1]) + 1)[ascending]
        return Replacement(ascending + self.target.first_row, rows, bias)

    def _changed_rows(self, trained: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Indices and rows of the saved weight, but for the `trained` tokens, whose rows are saved apart."""
        for first, part in self._weight_in_parts():
            rows = part.to(self.dtype)
            indices = first + torch.arange(len(rows))
            is_changed = ~torch.isin(indices, trained)
            in_base = max(0, min(len(rows), self.target.rows - first))
            if in_base:
                base_rows = self.target.weight(first, first + in_base)
                is_changed[:in_base] &= (rows[:in_base] != base_rows).any(1)
            yield indices[is_changed], rows[is_changed]


def _join(first: Replacement | None, second: Replacement | None) -> Replacement | None:
    if first is None or second is None:
        return first or second
    bias = None
    if first.bias is not None and second.bias is not None:
        bias = torch.cat([first.bias, second.bias])
    indices = torch.cat([first.indices, second.indices])
    return Replacement(indices, torch.cat([first.rows, second.rows]), bias)
