"""What each family of vision model defines: how it cuts, spells and encodes an image."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from PIL import Image

# The inputs of the tower for one tile, by transformers' names.
TilePixels: TypeAlias = dict[str, torch.Tensor]

# Qwen's processor refuses a longer strip, and CLIP's would blow it up to gigabytes before it crops.
MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class Layout:
    """The place that one image takes in a prompt."""

    text: str  # stands in for its placeholder
    tile_tokens: tuple[int, ...]  # how many placeholders in that text each tile fills
    grid: tuple[int, int] | None = None  # with M-RoPE, the rows and columns of its tokens
    visible_tokens: int = 0  # with cross-attention, how many of the tower's rows are not padding


class VisionFamily(ABC):
    """`max_tiles` is None for the processor's own choice."""

    # The ends of the names of modules in the language model that act on images alone.
    image_modules: ClassVar[tuple[str, ...]] = ()
    # With cross-attention, how many rows the tower gives for each image, padding included.
    memory_tokens: int = 0

    def __init__(
        self,
        config: Any,
        processor: Any,
        placeholder: str,
        max_tiles: int | None,
    ) -> None:
        self.placeholder = placeholder
        self._config = config
        self._processor = processor
        self._max_tiles = max_tiles

    @abstractmethod
    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]: ...

    @abstractmethod
    def resized_pixels(self, width: int, height: int) -> int:
        """About how many pixels the processor scales such an image to, and no fewer."""

    def with_start_token(self, text: str, start_token: str) -> str:
        """Most families leave the start token to the template or the tokenizer."""
        return text

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        """[tokens, the decoder's width]"""
        features = model.get_image_features(**pixels, return_dict=True).pooler_output
        rows = torch.cat(list(features)).flatten(0, -2)
        # Granite scales whatever its layers are given. Gemma scales only what its table gives.
        return rows * float(getattr(self._config.text_config, "embedding_multiplier", 1))

    def keys_and_values(self, model: Any, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """For each layer of cross-attention, float32 [tokens, keys and then values]."""
        return iter(())

    def _process(self, images: Any, **options: Any) -> Any:
        return self._processor(images, return_tensors="pt", **options)


def within_aspect_ratio(image: Image.Image) -> tuple[int, int]:
    """The image's size, with a side that is too long for the other cut short."""
    width = min(image.width, MAX_ASPECT_RATIO * image.height)
    height = min(image.height, MAX_ASPECT_RATIO * image.width)
    return width, height
