"""From an adapter's tensors to what a backend does at each site, and to a digest of just that."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from lorakit.backends.protocol import LoraPair, Replacement, Update
from lorakit.base.errors import AdapterError
from lorakit.lora.base import Base, Target
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import Tensors, shapes_of
from lorakit.lora.fit import Fit, fit_to_base
from lorakit.lora.keys import Role, kinds_of

# For each type, its bits as an integer without the sign, and the least of those that is not finite.
_FLOAT_BITS = {
    torch.bfloat16: (torch.int16, 0x7FFF, 0x7F80),
    torch.float16: (torch.int16, 0x7FFF, 0x7C00),
    torch.float32: (torch.int32, 0x7FFF_FFFF, 0x7F80_0000),
    torch.float64: (torch.int64, 2**63 - 1, 0x7FF << 52),
}
# A vocabulary's worth of float32 rows at once would be hundreds of megabytes.
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class AdapterContent:
    updates: dict[int, Update]
    identity: list[bytes | memoryview]  # everything that decides the answer, and nothing else
    vocabulary_size: int
    kinds: tuple[str, ...]  # beyond plain LoRA
    sees_images: bool

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.identity:
            digest.update(piece)
        return digest.digest()


def build_content(tensors: Tensors, config: AdapterConfig, base: Base) -> AdapterContent:
    fit = fit_to_base(shapes_of(tensors), config, base)
    updates: dict[int, Update] = defaultdict(Update)
    identity: list[bytes | memoryview] = [repr((fit.vocabulary_size, config.invocation)).encode()]
    for name, module in fit.modules.items():
        target = base.modules.targets[name]
        saved = {role: tensors[key] for role, key in sorted(module.keys.items())}
        scale = config.scale_of(module.name) if module.has_lora else 0.0
        token_ids = config.tokens_of(module.name) if "tokens" in saved else ()
        bits = {role: checked_bits(module.keys[role], tensor) for role, tensor in saved.items()}
        layout = [(role, saved[role].dtype, array.shape) for role, array in bits.items()]
        identity += [repr((name, scale, token_ids, layout)).encode(), *(array.data for array in bits.values())]
        _Module(target, saved, scale, token_ids, base.dtype).add_to(updates[target.site])
    used = {site: update for site, update in updates.items() if not _is_empty(update)}
    kinds, sees_images = _kinds(fit, used, config, base), not base.modules.image_sites.isdisjoint(used)
    if config.invocation and len(kinds) > 1:
        raise AdapterError(
            "activated LoRA with changed base weights is not supported: that would change the base's prefix."
        )
    if config.invocation and sees_images:
        raise AdapterError("activated LoRA on a vision tower is not supported: an image has no invocation.")
    return AdapterContent(used, identity, fit.vocabulary_size, tuple(kinds), sees_images)


def _kinds(fit: Fit, updates: dict[int, Update], config: AdapterConfig, base: Base) -> list[str]:
    """Those that the keys show, and one for saved weights that the config does not announce."""
    kinds = kinds_of(list(fit.modules.values()), config)
    is_resized = fit.vocabulary_size != base.modules.vocabulary_size
    replaces = any(update.replacement or update.norm is not None for update in updates.values())
    is_announced = "modules_to_save" in kinds or "trainable tokens" in kinds
    return [*kinds, "changed base weights"] if (is_resized or replaces) and not is_announced else kinds


def checked_bits(key: str, tensor: torch.Tensor) -> np.ndarray:
    """Checks on the bits, which is several times as fast as torch's isfinite on a small tensor."""
    if tensor.dtype not in _FLOAT_BITS:
        raise AdapterError(f"the tensor {key} is {tensor.dtype}. Save it in float32, float16 or bfloat16.")
    integer, unsigned, infinity = _FLOAT_BITS[tensor.dtype]
    bits: np.ndarray = tensor.view(integer).numpy()
    if bits.size and (bits & unsigned).max() >= infinity:
        raise AdapterError(f"the tensor {key} holds NaN or infinity. Training diverged: use an earlier checkpoint.")
    return bits


def _is_empty(update: Update) -> bool:
    return not (update.pairs or update.replacement or update.gain_and_shift or update.norm is not None)


@dataclass(frozen=True)
class _Module:
    target: Target
    saved: dict[Role, torch.Tensor]
    scale: float
    token_ids: tuple[int, ...]
    dtype: torch.dtype

    def add_to(self, update: Update) -> None:
        """The modules of a fused projection come in order, and each extends what those before it left."""
        target, saved = self.target, self.saved
        if target.kind == "norm":
            update.norm = saved["weight"].float() + target.norm_offset if "weight" in saved else None
        elif "weight" in saved or "tokens" in saved:
            update.replacement = _join(update.replacement, self._replacement())
        if "down" in saved:
            update.pairs.append(LoraPair(saved["down"], saved["up"], target.first_row, self.scale))
        if "table_down" in saved:
            update.pairs.append(LoraPair(saved["table_down"].T.contiguous(), saved["table_up"], 0, self.scale))
        if "magnitude" in saved or "bias" in saved or "up_bias" in saved:
            gain, shift = update.gain_and_shift or (torch.ones(0), torch.zeros(0))
            own_gain, own_shift = self._gain_and_shift()
            gap = (0, target.first_row - len(gain))
            gain, shift = functional.pad(gain, gap, value=1.0), functional.pad(shift, gap)
            update.gain_and_shift = torch.cat([gain, own_gain]), torch.cat([shift, own_shift])

    def _base_bias(self, size: int) -> torch.Tensor:
        """As the backend adds it. Added tokens have none."""
        bias = torch.zeros(0) if self.target.bias is None else self.target.bias.float()
        return functional.pad(bias, (0, size - len(bias)))

    def _gain_and_shift(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The site's output has the base's bias in it, which DoRA must not scale and a saved bias replaces."""
        saved = self.saved
        size = len(next(tensor for role, tensor in saved.items() if role in ("magnitude", "bias", "up_bias")))
        gain = saved["magnitude"].float() / self._merged_norms() if "magnitude" in saved else torch.ones(size)
        if not gain.isfinite().all():
            raise AdapterError("DoRA divides by the norm of a weight row that is zero. PEFT gives NaN for it too.")
        base_bias = self._base_bias(size)
        shift = saved.get("bias", base_bias).float() - gain * base_bias
        return gain, shift + self.scale * saved["up_bias"].float() if "up_bias" in saved else shift

    def _merged_norms(self) -> torch.Tensor:
        """The norm of W + sBA for each output: a row of a projection, or a column of an embedding."""
        saved, is_table = self.saved, self.target.kind == "embedding"
        left, right = (saved["table_down"].T, saved["table_up"].T) if is_table else (saved["up"], saved["down"])
        squares = [
            (rows + self.scale * left[first : first + len(rows)].float() @ right.float())
            .square()
            .sum(0 if is_table else 1)
            for first, rows in self._weight_in_parts()
        ]
        return (torch.stack(squares).sum(0) if is_table else torch.cat(squares)).sqrt()

    def _weight_in_parts(self) -> Iterator[tuple[int, torch.Tensor]]:
        """The module's weight under this adapter, before its LoRA."""
        saved = self.saved.get("weight")
        saved = saved.T if saved is not None and self.target.transposed else saved
        count = self.target.rows if saved is None else len(saved)
        for first in range(0, count, _ROWS_AT_ONCE):
            stop = min(count, first + _ROWS_AT_ONCE)
            yield first, self.target.weight(first, stop) if saved is None else saved[first:stop].float()

    def _replacement(self) -> Replacement | None:
        """Only the rows that differ from the base's. A table saved for a few added tokens costs those few."""
        indices, rows = [torch.zeros(0, dtype=torch.long)], [torch.zeros(0, self.target.columns, dtype=self.dtype)]
        trained = torch.tensor(self.token_ids, dtype=torch.long)
        for first, part in self._weight_in_parts() if "weight" in self.saved else ():
            shared = max(0, min(len(part), self.target.rows - first))
            places, part = first + torch.arange(len(part)), part.to(self.dtype)
            changed = ~torch.isin(places, trained)
            if shared:
                changed[:shared] &= (part[:shared] != self.target.weight(first, first + shared)).any(1)
            indices.append(places[changed])
            rows.append(part[changed])
        if "tokens" in self.saved:
            indices.append(trained)
            rows.append(self.saved["tokens"].to(self.dtype))
        ascending, order = torch.cat(indices).sort()
        if len(ascending) == 0:
            return None
        bias = None if self.target.bias is None else self._base_bias(int(ascending[-1]) + 1)[ascending]
        return Replacement(ascending + self.target.first_row, torch.cat(rows)[order], bias)


def _join(first: Replacement | None, second: Replacement | None) -> Replacement | None:
    if first is None or second is None:
        return first or second
    bias = None if first.bias is None or second.bias is None else torch.cat([first.bias, second.bias])
    return Replacement(torch.cat([first.indices, second.indices]), torch.cat([first.rows, second.rows]), bias)
