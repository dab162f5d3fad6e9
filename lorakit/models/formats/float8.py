"""transformers' "fp8": a scale for each block, as DeepSeek and Qwen publish it, or for each tensor."""

from dataclasses import dataclass
from typing import Self

import torch

from lorakit.backends.narrow import Float8Weights
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.experts import StoredExpert
from lorakit.models.formats import stored
from lorakit.models.formats.stored import WHOLE_ROW, Settings, UnsupportedFormatError

_SIGN = 0x80
_NAN = 0xFF  # with the sign set


@dataclass(frozen=True)
class Float8(WeightFormat):
    block: tuple[int, int]

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        if settings.get("fmt") not in (None, "e4m3"):
            raise UnsupportedFormatError(f"FP8 as {settings['fmt']}")
        shape = settings.get("weight_block_size")
        if shape is None:
            return cls((WHOLE_ROW, WHOLE_ROW))
        return cls(stored.read_block_shape(shape, "FP8"))

    def read(self, module: StoredModule) -> Float8Weights | None:
        if isinstance(module, StoredExpert):
            return _read_expert(module, self.block) if module.has_twin("_scale_inv") else None
        if module.is_whole() and not module.has_any("weight_scale_inv", "weight_scale"):
            return None
        # Despite its name, the first multiplies the weights too.
        leaf = "weight_scale" if module.has_any("weight_scale") else "weight_scale_inv"
        return read_float8(module, leaf, self.block)


def read_float8(module: StoredModule, scale_leaf: str, block: tuple[int, int]) -> Float8Weights:
    block = stored.within(block[0], module.outputs), stored.within(block[1], module.inputs)
    weight = module.read("weight", (torch.float8_e4m3fn,), [module.outputs, module.inputs])
    codes = _checked_codes(weight, module, "weight")
    scales = stored.read_block_scales(module, scale_leaf, block)
    return Float8Weights(inputs=module.inputs, codes=codes, scales=scales, group_size=block[1])


def _read_expert(module: StoredExpert, block: tuple[int, int]) -> Float8Weights:
    height = stored.within(block[0], module.all_outputs)
    width = stored.within(block[1], module.inputs)
    weight = module.read_twin("", (torch.float8_e4m3fn,), [module.all_outputs, module.inputs])[module.rows]
    grid_shape = [stored.pieces(module.all_outputs, height), stored.pieces(module.inputs, width)]
    grid = module.read_twin("_scale_inv", stored.SCALE_TYPES, grid_shape).float()
    if not grid.isfinite().all():
        raise module.damaged("_scale_inv", "holds NaN or infinity")
    scales = grid[torch.arange(module.all_outputs)[module.rows] // height]
    return Float8Weights(
        inputs=module.inputs, codes=_checked_codes(weight, module, ""), scales=scales, group_size=width
    )


def _checked_codes(weight: torch.Tensor, module: StoredModule, leaf: str) -> torch.Tensor:
    codes = weight.view(torch.uint8)
    if (codes | _SIGN).max() == _NAN:
        raise module.damaged(leaf, "holds NaN")
    return codes
