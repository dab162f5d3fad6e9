"""LLaVA: one tile, cropped from the centre."""

from typing import Any

from PIL import Image
from transformers import PreTrainedTokenizerBase

from lorakit.models.vision.families.base import (
    MAX_ASPECT_RATIO,
    Layout,
    TilePixels,
    VisionFamily,
    within_aspect_ratio,
)

_CLIP = "clip_vision_model"
_SIGLIP = "siglip_vision_model"


class Llava(VisionFamily):
    def __init__(
        self,
        config: Any,
        processor: Any,
        tokenizer: PreTrainedTokenizerBase,
        max_tiles: int | None,
    ) -> None:
        super().__init__(config, processor, tokenizer, max_tiles)
        tower = config.vision_config
        self._tokens: int = (tower.image_size // tower.patch_size) ** 2
        if tower.model_type == _CLIP:
            self._tokens += 1  # the class token
        if config.vision_feature_select_strategy == "default":
            self._tokens -= 1  # it drops the first token, whatever that is

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        tower = config.vision_config.model_type
        return None if tower in (_CLIP, _SIGLIP) else f"its tower is {tower}, and lorakit knows CLIP and SigLIP there"

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        width, height = within_aspect_ratio(image)
        if (width, height) != image.size:
            left = (image.width - width) // 2
            top = (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        tile = {"pixel_values": self._process([image])["pixel_values"]}
        return Layout(self.placeholder * self._tokens, (self._tokens,)), [tile]

    def resized_pixels(self, width: int, height: int) -> int:
        """The shorter side is scaled to the tile's before the crop."""
        aspect_ratio = min(max(width, height) / min(width, height), MAX_ASPECT_RATIO)
        return int(self._config.vision_config.image_size**2 * aspect_ratio)
