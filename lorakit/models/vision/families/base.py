"""What each family of vision model defines: how it cuts, spells and encodes an image."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from PIL import Image
from transformers import PreTrainedTokenizerBase

from lorakit.base.checks import LARGEST_COUNT
from lorakit.base.errors import ModelError

# The inputs of the tower for one tile, by transformers' names.
TilePixels: TypeAlias = dict[str, torch.Tensor]

# Qwen's processor refuses a longer strip, and CLIP's would blow it up to gigabytes before it crops.
MAX_ASPECT_RATIO = 200
# Where an image is encoded whole, `max_image_tiles` counts this area as one tile.
TILE_PIXELS = 448 * 448


@dataclass(frozen=True)
class Layout:
    """The place that one image takes in a prompt."""

    text: str  # stands in for its placeholder
    tile_tokens: tuple[int, ...]  # how many placeholders in that text each tile fills
    grid: tuple[int, int] | None = None  # with M-RoPE, the rows and columns of its tokens
    visible_tokens: int = 0  # with cross-attention, how many of the tower's rows are not padding
    run_tokens: int = 0  # if other tokens stand among a tile's placeholders, after how many of them


class VisionFamily(ABC):
    """`max_tiles` is None for the processor's own choice."""

    # The ends of the names of modules in the language model that act on images alone.
    image_modules: ClassVar[tuple[str, ...]] = ()
    # The model's parts for what lorakit does not take, such as audio. They are not loaded.
    unused_parts: ClassVar[tuple[str, ...]] = ()
    # If positions or masks depend on which tokens are an image, the input that tells transformers' model so.
    token_types_input: ClassVar[str | None] = None
    # Whether a larger image is one larger tile.
    grows_with_image: ClassVar[bool] = False
    # With cross-attention, how many rows the tower gives for each image, padding included.
    memory_tokens: int = 0

    def __init__(
        self,
        config: Any,
        processor: Any,
        tokenizer: PreTrainedTokenizerBase,
        max_tiles: int | None,
    ) -> None:
        self._config = config
        self._processor = processor
        self._tokenizer = tokenizer
        self._max_tiles = max_tiles
        self._image_token = self._spell(config.image_token_id)

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """Why this config's tower cannot run, if it cannot."""
        return None

    @property
    def placeholder(self) -> str:
        """What a prompt has for each image."""
        return self._image_token

    @property
    def longest_run(self) -> int:
        """If the tokens of a tile attend to each other in both directions, the most that it has. Else 0."""
        return 0

    @abstractmethod
    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]: ...

    @abstractmethod
    def resized_pixels(self, width: int, height: int) -> int:
        """About how many pixels the processor scales such an image to, and no fewer."""

    def with_start_token(self, text: str, start_token: str) -> str:
        """Most families leave the start token to the template or the tokenizer."""
        return text

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        """[tokens, the decoder's width], with as many columns again for each block that adds features."""
        features = model.get_image_features(**pixels, return_dict=True).pooler_output
        rows = torch.cat(list(features)).flatten(0, -2)
        # Granite scales whatever its layers are given. Gemma scales only what its table gives.
        return rows * float(getattr(self._config.text_config, "embedding_multiplier", 1))

    def keys_and_values(self, model: Any, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """For each layer of cross-attention, float32 [tokens, keys and then values]."""
        return iter(())

    def _spell(self, token: int | None) -> str:
        text = None
        if token is not None and 0 <= token <= LARGEST_COUNT:  # or the tokenizer raises
            text = self._tokenizer.convert_ids_to_tokens(token)
        if not isinstance(text, str):
            raise ModelError(f"its tokenizer lacks the image token {token}")
        return text

    def _process(self, images: Any, **options: Any) -> Any:
        return self._processor(images, return_tensors="pt", **options)


def within_aspect_ratio(image: Image.Image) -> tuple[int, int]:
    """The image's size, with a side that is too long for the other cut short."""
    width = min(image.width, MAX_ASPECT_RATIO * image.height)
    height = min(image.height, MAX_ASPECT_RATIO * image.width)
    return width, height
