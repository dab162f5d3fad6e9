"""The language model of Qwen2.5-VL: Qwen2, with a rotary position on each of three axes."""

from dataclasses import replace

from lorakit.backends.protocol import AttentionStyle
from lorakit.models.families.qwen2 import Qwen2

_DEFAULT_SECTIONS = (16, 24, 24)


class Qwen25VL(Qwen2):
    def make_style(self, layer_type: str, uses_rope: bool) -> AttentionStyle:
        sections = self.config.rope_parameters.get("mrope_section", _DEFAULT_SECTIONS)
        return replace(super().make_style(layer_type, uses_rope), sections=tuple(sections))
