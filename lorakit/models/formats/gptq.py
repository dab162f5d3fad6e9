"""GPTQ, as AutoGPTQ and GPTQModel write it. Every tensor has the outputs last."""

from dataclasses import dataclass
from typing import Self

import torch

from lorakit.backends.narrow import AffineWeights, split_nibbles
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.formats import stored
from lorakit.models.formats.stored import Settings, UnsupportedFormatError, pieces

_WORDS = (torch.int32,)
# A one in each code of a word.
_ONES = {4: 0x1111_1111, 8: 0x0101_0101}
# The weights of a projection that follows a LayerNorm can drift from zero together.
_CENTRED_MODULES = ("o_proj", "down_proj")
_SAMPLED_OUTPUTS = 64
_FEWEST_TO_JUDGE = 4096  # weights. Chance moves their mean by about a twentieth of a step
_NEAR_A_STEP = 0.25


@dataclass(frozen=True)
class Gptq(WeightFormat):
    bits: int
    group_size: int
    has_act_order: bool
    is_version_1: bool
    is_symmetric: bool
    varies_by_module: bool  # GPTQModel's `dynamic`

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise UnsupportedFormatError(f"GPTQ in the {layout} layout")
        bits = settings.get("bits")
        if bits not in (4, 8):
            raise UnsupportedFormatError(f"GPTQ in {bits!r} bits")
        if settings.get("pack_dtype") not in (None, "int32"):
            raise UnsupportedFormatError(f"GPTQ in words of {settings['pack_dtype']}")
        for extra in ("rotation", "adapter"):
            if settings.get(extra):
                raise UnsupportedFormatError(f"GPTQ and its {extra}")
        return cls(
            bits=int(bits),
            group_size=stored.read_group_size(settings, "GPTQ"),
            has_act_order=bool(settings.get("desc_act")),
            is_version_1=layout == "gptq",
            is_symmetric=bool(settings.get("sym", True)),
            varies_by_module=bool(settings.get("dynamic")),
        )

    def read(self, module: StoredModule) -> AffineWeights | None:
        if not module.has_any("qweight", "qzeros", "scales"):
            return None
        bits, group_size = self._sizes(module)
        groups = pieces(module.inputs, group_size)
        words = module.read("qweight", _WORDS, [pieces(module.inputs * bits, 32), module.outputs])
        scales = stored.read_scales(module, "scales", [groups, module.outputs])

        zeros = self._read_zeros(module, bits, groups)

        order = None
        if module.has_any("g_idx") or self.has_act_order:
            order = stored.read_order(module, "g_idx", group_size)
        codes = stored.bytes_of_words(words.T.contiguous(), bits, module.inputs)
        if bits == 4 and module.name.endswith(_CENTRED_MODULES) and (zeros != zeros[0, 0]).any():
            self._require_centred(module, codes, zeros)
        return AffineWeights(
            inputs=module.inputs,
            bits=bits,
            codes=stored.reorder(codes, bits, order),
            scales=scales.T.contiguous(),
            group_size=group_size,
            zeros=zeros.T.contiguous(),
            order=order,
        )

    def _read_zeros(self, module: StoredModule, bits: int, groups: int) -> torch.Tensor:
        """The first version stores each zero point less one. Some files are labelled with the other version."""
        words = module.read("qzeros", _WORDS, [groups, pieces(module.outputs * bits, 32)])
        zeros = stored.unpack_words(words, bits, module.outputs)
        middle = 2 ** (bits - 1)
        if self.is_symmetric and ((zeros == middle).all() or (zeros == middle - 1).all()):
            return torch.full_like(zeros, middle)
        if not self.is_version_1:
            return zeros
        # A zero point of 0 has borrowed from its neighbour, so whole words are added, as GPTQModel does.
        return stored.unpack_words(words + _ONES[bits], bits, module.outputs)

    def _require_centred(self, module: StoredModule, codes: torch.Tensor, zeros: torch.Tensor) -> None:
        """Its weights average to nearly zero, and under the wrong version to a whole 4-bit step."""
        sampled = slice(None, None, pieces(module.outputs, _SAMPLED_OUTPUTS))
        levels = split_nibbles(codes[sampled])[:, : module.inputs]
        if levels.numel() < _FEWEST_TO_JUDGE:
            return
        mean = float(levels.float().mean() - zeros[:, sampled].float().mean())
        other_layout, its_shift = ("gptq_v2", -1) if self.is_version_1 else ("gptq", 1)
        if abs(mean - its_shift) < _NEAR_A_STEP:
            raise module.damaged("qzeros", f'is one step off. Set checkpoint_format to "{other_layout}"')

    def _sizes(self, module: StoredModule) -> tuple[int, int]:
        """Its bits and its group size. Where the config has exceptions, the tensors show them."""
        if not self.varies_by_module:
            return self.bits, stored.within(self.group_size, module.inputs)
        words = module.shape_of("qweight")[:1]
        bits = 8 if words == [pieces(module.inputs, 4)] else 4
        groups = module.read("g_idx", (torch.int32, torch.int64), [module.inputs])
        return bits, max(1, int((groups == 0).sum()))
