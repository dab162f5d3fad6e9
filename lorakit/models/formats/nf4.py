"""Quantises a full model as a QLoRA run does: NF4 in blocks of 64, with double quantisation.

Every rounding here is that of bitsandbytes on a CPU, in its order, so that the bits are its bits.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch.nn import functional

from lorakit.backends.narrow import CodebookWeights
from lorakit.lora.keys import CLASSIFIER_HEAD
from lorakit.lora.quantization import is_in_parts
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.experts import ExpertModule, StoredExpert, StoredRouter
from lorakit.models.formats.bitsandbytes import NF4_VALUES, by_rows, expand_scales
from lorakit.models.formats.stored import pieces
from lorakit.models.packing import EMBEDDING, HEAD

_BLOCK = 64
_NESTED_BLOCK = 256
_SMALLEST_SCALE = np.float32(1e-38)
# A slab is compared with 15 bounds in turn, so it should stay in the processor's cache.
_SLAB_WEIGHTS = 2**16
_LOOKUP_STEPS = 65535


@dataclass(frozen=True)
class Nf4Quantizer(WeightFormat):
    # transformers quantises every linear layer but the head, in a vision tower too.
    skipped: frozenset[str] = frozenset({EMBEDDING, HEAD, CLASSIFIER_HEAD})
    # Experts are no linear layers there, so it leaves them whole. Before its version 5 they were.
    with_experts: bool = False
    whole_parts: tuple[str, ...] = ()  # every module within one of these is skipped too

    @property
    def stores_codes(self) -> bool:
        return False

    def read(self, module: StoredModule) -> CodebookWeights | None:
        if (
            module.name in self.skipped
            or is_in_parts(module.name, self.whole_parts)
            or isinstance(module, StoredRouter)
        ):
            return None
        if isinstance(module, ExpertModule) and not self.with_experts:
            return None
        codes, scales = _quantize(module.whole().flatten(), module.dtype)
        if not scales.isfinite().all():
            raise module.damaged("" if isinstance(module, StoredExpert) else "weight", "holds NaN or infinity")
        return by_rows(module, codes, _quantize_scales(scales), _BLOCK, NF4_VALUES)

    def dtype_in_peft(self, module: StoredModule) -> torch.dtype:
        return module.dtype


def _quantize(weights: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Two codes to a byte with the low half first, and each block's largest size."""
    blocks = pieces(len(weights), _BLOCK)
    codes = np.empty(blocks * _BLOCK // 2, np.uint8)
    scales = np.empty(blocks, np.float32)
    bounds = _midpoints(NF4_VALUES).numpy()
    for first in range(0, len(weights), _SLAB_WEIGHTS):
        # transformers converts a tensor to the model's type before it quantises it.
        slab = weights[first : first + _SLAB_WEIGHTS].to(dtype).float()
        normalized, largest = _normalize(slab)
        scales[first // _BLOCK :][: len(largest)] = largest
        pairs = _count_below(bounds, normalized).view(np.uint16)
        codes[first // 2 :][: len(pairs)] = pairs | pairs >> 4  # the cast keeps the low byte
    return torch.from_numpy(codes), torch.from_numpy(scales)


@np.errstate(all="ignore")  # a weight that is not finite shows in its scale
def _normalize(slab: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Whole blocks from -1 to 1, flattened, and the scale of each. torch would wake its threads for each step."""
    blocks = _in_blocks(slab, _BLOCK).numpy()
    # Sizes have the order of their bits, and integers are compared faster.
    largest = np.abs(blocks).view(np.int32).max(1).view(np.float32)
    divisors = np.maximum(largest, _SMALLEST_SCALE)
    normalized = blocks * np.reciprocal(divisors)[:, None]
    if len(slab) % _BLOCK:
        # A last, shorter block is divided, which rounds otherwise.
        normalized[-1] = blocks[-1] / divisors[-1]
        largest[-1] = divisors[-1]
    return normalized.ravel(), largest


def _count_below(bounds: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Several times as fast as a binary search, whose branches cannot be predicted."""
    counts = np.zeros(len(values), np.uint8)
    for bound in bounds:
        counts += (values > bound).view(np.uint8)
    return counts


def _quantize_scales(scales: torch.Tensor) -> torch.Tensor:
    """What is left of the scales once they have been stored in 8 bits."""
    offset = scales.mean()
    blocks = _in_blocks(scales - offset, _NESTED_BLOCK)
    outer = blocks.abs().amax(1)
    normalized = (blocks * (1 / outer)[:, None]).nan_to_num(0.0).clamp(-1, 1)
    steps = ((normalized + 1) * 0.5 * _LOOKUP_STEPS + 0.5).int()
    levels = _nearest_levels()[steps.flatten()[: len(scales)]]
    return expand_scales(levels, outer, _NESTED_BLOCK, float(offset))


@cache
def _nearest_levels() -> torch.Tensor:
    """For each of 65,536 even steps from -1 to 1, the nearest of the 256 levels of a scale."""
    levels = _dynamic_levels()
    steps = torch.arange(_LOOKUP_STEPS + 1, dtype=torch.float32)
    return levels[torch.bucketize(2 * steps / _LOOKUP_STEPS - 1, _midpoints(levels))]


def _dynamic_levels() -> torch.Tensor:
    """Seven decades up to 1, each with twice as many even levels as the one below, and both signs."""
    levels = [torch.tensor([0.0, 1.0], dtype=torch.float32)]
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32)
        sizes = 10 ** (decade - 6) * _midpoints(edges)
        levels += [sizes, -sizes]
    return torch.cat(levels).sort().values


def _midpoints(ascending: torch.Tensor) -> torch.Tensor:
    return (ascending[:-1] + ascending[1:]) / 2


def _in_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    if len(values) % size:
        values = functional.pad(values, (0, -len(values) % size))
    return values.view(-1, size)
