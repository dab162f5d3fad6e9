"""A picture for `verify`, without which an adapter's part on a vision tower would go untested."""

from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

if TYPE_CHECKING:
    from lorakit.models.vision.vision import Vision

# The least that Mllama takes. It leaves a square picture whole on the others.
TILES = 4


class ProbeImage:
    def __init__(self, vision: "Vision") -> None:
        size = 256, 256
        bands = (
            Image.effect_mandelbrot(size, (-2, -1.5, 1, 1.5), 30),
            Image.linear_gradient("L"),
            Image.radial_gradient("L"),
        )
        self.image = Image.merge("RGB", bands)
        self.prompt = f"Look at this picture: {vision.family.placeholder} It shows"
        self.token = vision.token
        can_be_generated = vision.token < vision.modules.vocabulary_size
        self.banned_tokens = [vision.token] if can_be_generated else []
        self._token_types = vision.family.token_types_input
        _, (self._pixels,) = vision.family.cut(self.image)

    def inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        """What transformers' model takes beside these ids."""
        is_image = (ids == self.token).long()
        if not is_image.any():
            return {}
        if "aspect_ratio_mask" in self._pixels:  # Mllama's text sees the image from its token on
            sees_image = is_image.cumsum(1)[:, :, None, None]
            return self._pixels | {"cross_attention_mask": sees_image * self._pixels["aspect_ratio_mask"]}
        if self._token_types:
            return self._pixels | {self._token_types: is_image}
        return self._pixels
