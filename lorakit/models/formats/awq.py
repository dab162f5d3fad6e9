"""AWQ in AutoAWQ's GEMM layout, where a word holds eight outputs of one input."""

from dataclasses import dataclass
from typing import Self

import torch

from lorakit.backends.narrow import AffineWeights, join_nibbles, split_nibbles
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.formats import stored
from lorakit.models.formats.stored import Settings, UnsupportedFormatError, pieces

_CODES_IN_WORD = 8


@dataclass(frozen=True)
class Awq(WeightFormat):
    group_size: int

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        for field in ("version", "format", "checkpoint_format"):
            layout = str(settings.get(field) or "gemm").lower()
            if layout != "gemm":
                raise UnsupportedFormatError(f"AWQ in the {layout} layout")
        if settings.get("backend") == "llm-awq":
            raise UnsupportedFormatError("AWQ in the llm-awq layout")
        if settings.get("bits", 4) != 4:
            raise UnsupportedFormatError(f"AWQ in {settings['bits']!r} bits")
        return cls(stored.read_group_size(settings, "AWQ"))

    def read(self, module: StoredModule) -> AffineWeights | None:
        if not module.has_any("qweight", "qzeros", "scales"):
            return None
        group_size = stored.within(self.group_size, module.inputs)
        groups = pieces(module.inputs, group_size)
        codes = _by_output(module, "qweight", module.inputs)
        return AffineWeights(
            inputs=module.inputs,
            bits=4,
            codes=join_nibbles(codes),
            scales=stored.read_scales(module, "scales", [groups, module.outputs]).T.contiguous(),
            group_size=group_size,
            zeros=_by_output(module, "qzeros", groups),
        )


def _by_output(module: StoredModule, leaf: str, rows: int) -> torch.Tensor:
    """uint8 [outputs, rows]. A word has its four even outputs, and then its four odd ones."""
    words = module.read(leaf, (torch.int32,), [rows, pieces(module.outputs, _CODES_IN_WORD)])
    by_word = words.T.contiguous()
    codes = split_nibbles(by_word.flatten().view(torch.uint8)).view(-1, rows, 2, 4)
    return codes.permute(0, 3, 2, 1).reshape(-1, rows)[: module.outputs].contiguous()
