"""MXFP4, in which gpt-oss publishes its experts: floats of 4 bits, and a power of two for each 32."""

from dataclasses import dataclass
from typing import Self

import torch

from lorakit.backends.narrow import CodebookWeights
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.experts import StoredExpert
from lorakit.models.formats.stored import Settings

_GROUP = 32
_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
# A table must lie within 1. Moving a power of two from it to the scales changes no bit.
_OCTAVES = 3
_VALUES = torch.cat([_SIZES, -_SIZES]) / 2**_OCTAVES
_EXPONENT_BIAS = 127
_LARGEST_EXPONENT = 2 * _EXPONENT_BIAS - _OCTAVES
_MANTISSA_BITS = 23


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    @classmethod
    def parse(cls, settings: Settings) -> Self:
        return cls()

    @property
    def stores_codes(self) -> bool:
        """Only experts have any."""
        return False

    def read(self, module: StoredModule) -> CodebookWeights | None:
        if not isinstance(module, StoredExpert) or not module.has_twin("_blocks"):
            return None
        groups, rest = divmod(module.inputs, _GROUP)
        if rest:
            raise module.damaged("_blocks", f"cannot hold rows of {module.inputs} weights in groups of {_GROUP}")
        # Unlike the whole tensor, these are never transposed.
        codes = module.read_twin("_blocks", (torch.uint8,), [module.all_outputs, groups, _GROUP // 2])[module.rows]
        exponents = module.read_twin("_scales", (torch.uint8,), [module.all_outputs, groups])[module.rows]
        if exponents.max() > _LARGEST_EXPONENT:
            raise module.damaged("_scales", "holds NaN, or scales that are too large for float32")
        # float32 has the same bias, so an exponent needs only to be put in its place.
        scales = ((exponents.int() + _OCTAVES) << _MANTISSA_BITS).view(torch.float32)
        return CodebookWeights(
            inputs=module.inputs, codes=codes.flatten(1), scales=scales, group_size=_GROUP, values=_VALUES
        )
