"""GPTQ, as AutoGPTQ and GPTQModel write it. Every tensor has the outputs last."""

from dataclasses import dataclass
from typing import Self

import torch

from lorakit.backends.narrow import AffineWeights
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.formats import stored
from lorakit.models.formats.stored import Settings, UnsupportedFormatError, pieces

_WORDS = (torch.int32,)
# A one in each code of a word.
_ONES = {4: 0x1111_1111, 8: 0x0101_0101}


@dataclass(frozen=True)
class Gptq(WeightFormat):
    bits: int
    group_size: int
    has_act_order: bool
    is_version_1: bool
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
            varies_by_module=bool(settings.get("dynamic")),
        )

    def read(self, module: StoredModule) -> AffineWeights | None:
        if not module.has_any("qweight", "qzeros", "scales"):
            return None
        bits, group_size = self._sizes(module)
        groups = pieces(module.inputs, group_size)
        words = module.read("qweight", _WORDS, [pieces(module.inputs * bits, 32), module.outputs])
        scales = stored.read_scales(module, "scales", [groups, module.outputs])

        zero_words = module.read("qzeros", _WORDS, [groups, pieces(module.outputs * bits, 32)])
        if self.is_version_1:
            # It stores each zero point less one. A zero point of 0 has borrowed from its neighbour,
            # so whole words are added, as GPTQModel does.
            zero_words = zero_words + _ONES[bits]
        zeros = stored.unpack_words(zero_words, bits, module.outputs)

        order = None
        if module.has_any("g_idx") or self.has_act_order:
            order = stored.read_order(module, "g_idx", group_size)
        codes = stored.bytes_of_words(words.T.contiguous(), bits, module.inputs)
        return AffineWeights(
            inputs=module.inputs,
            bits=bits,
            codes=stored.reorder(codes, bits, order),
            scales=scales.T.contiguous(),
            group_size=group_size,
            zeros=zeros.T.contiguous(),
            order=order,
        )

    def _sizes(self, module: StoredModule) -> tuple[int, int]:
        """Its bits and its group size. Where the config has exceptions, the tensors show them."""
        if not self.varies_by_module:
            return self.bits, stored.within(self.group_size, module.inputs)
        words = module.shape_of("qweight")[:1]
        bits = 8 if words == [pieces(module.inputs, 4)] else 4
        groups = module.read("g_idx", (torch.int32, torch.int64), [module.inputs])
        return bits, max(1, int((groups == 0).sum()))
