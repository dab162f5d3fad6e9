"""Qwen3-VL: cut as in Qwen2.5-VL. Inner layers of its tower give features too."""

from typing import Any

import torch

from lorakit.models.vision.families.base import TilePixels
from lorakit.models.vision.families.qwen2_5_vl import Qwen25VL


class Qwen3VL(Qwen25VL):
    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        output = model.visual(pixels["pixel_values"], grid_thw=pixels["image_grid_thw"])
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)
