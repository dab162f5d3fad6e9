"""Ministral 3 and Mistral Small 3: Pixtral's tower on the whole image, with a token after each row."""

import math
from typing import Any

import torch
from PIL import Image

from lorakit.models.vision.families.base import TILE_PIXELS, Layout, TilePixels, VisionFamily

_ROW_END = "[IMG_BREAK]"
_IMAGE_END = "[IMG_END]"


class Mistral3(VisionFamily):
    grows_with_image = True

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        tower = config.vision_config.model_type
        return None if tower == "pixtral" else f"its tower is {tower}, and lorakit knows Pixtral's there"

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        edge = self._longest_edge(*image.size)
        # The processor would scale the short side of a thin strip to nothing.
        thinnest = max(image.size) // edge + 1
        if min(image.size) < thinnest:
            image = image.resize((max(image.width, thinnest), max(image.height, thinnest)))
        inputs = self._process([image], patch_size=self._token_side, size={"longest_edge": edge})
        rows, columns = (inputs["image_sizes"][0] // self._token_side).tolist()
        text = _ROW_END.join([self._image_token * columns] * rows) + _IMAGE_END
        tile = {name: inputs[name] for name in ("pixel_values", "image_sizes")}
        return Layout(text, (rows * columns,), run_tokens=columns), [tile]

    def resized_pixels(self, width: int, height: int) -> int:
        edge = self._longest_edge(width, height)
        return (min(width, edge) + self._token_side) * (min(height, edge) + self._token_side)

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        """`get_image_features` fails on an image of one token."""
        stated = self._config.vision_feature_layer
        layers = [stated] if isinstance(stated, int) else stated
        needs_all = layers != [-1]  # which for a large image take a gigabyte
        output = model.vision_tower(**pixels, output_hidden_states=needs_all)
        states = output.hidden_states if needs_all else [output.last_hidden_state]
        (patches,) = torch.cat([states[layer] for layer in layers], dim=-1)
        rows: torch.Tensor = model.multi_modal_projector(patches, pixels["image_sizes"])
        return rows

    @property
    def _token_side(self) -> int:
        return int(self._config.vision_config.patch_size * self._config.spatial_merge_size)

    def _longest_edge(self, width: int, height: int) -> int:
        edge = int(self._processor.size["longest_edge"])
        if self._max_tiles is None:
            return edge
        aspect_ratio = max(width, height) / min(width, height)
        return min(edge, int(math.sqrt(self._max_tiles * TILE_PIXELS * aspect_ratio)))
