"""The language model of Qwen3-VL with experts: Qwen3-VL's attention and features, and Qwen3 MoE's mixtures."""

from dataclasses import replace

from lorakit.models.experts import ExpertsShape
from lorakit.models.families.qwen3_moe import Qwen3Moe
from lorakit.models.families.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    def experts_shape(self) -> ExpertsShape:
        return replace(super().experts_shape(), may_be_stored_transposed=True)

    def normalizes(self) -> bool:
        return True
