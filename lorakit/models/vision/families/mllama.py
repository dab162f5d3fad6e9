"""Llama 3.2 Vision: an image is one token in the prompt, and is seen through cross-attention.

Its tiles attend to each other, so they are encoded as one, padding included.
"""

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import OptionError
from lorakit.models.vision.families.base import Layout, TilePixels, VisionFamily

_TOWER_INPUTS = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")


class Mllama(VisionFamily):
    image_modules = ("cross_attn.k_proj", "cross_attn.v_proj", "cross_attn.k_norm")

    def __init__(
        self,
        config: Any,
        processor: Any,
        tokenizer: PreTrainedTokenizerBase,
        max_tiles: int | None,
    ) -> None:
        super().__init__(config, processor, tokenizer, max_tiles)
        tower = config.vision_config
        tiles = tower.max_num_tiles
        if max_tiles is not None and max_tiles < tiles:
            raise OptionError(
                f"max_image_tiles cannot be {max_tiles}: Mllama's tower always computes {tiles}.",
                field="max_image_tiles",
            )
        patches = (tower.image_size // tower.patch_size) ** 2
        self._tile_tokens: int = patches + 1  # with the class token
        self.memory_tokens = tiles * self._tile_tokens

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        inputs = self._process([[image]])
        visible_tokens = int(inputs["aspect_ratio_mask"].sum()) * self._tile_tokens
        layout = Layout(self.placeholder, (1,), visible_tokens=visible_tokens)
        return layout, [{name: inputs[name] for name in _TOWER_INPUTS}]

    def resized_pixels(self, width: int, height: int) -> int:
        tower = self._config.vision_config
        return int(tower.max_num_tiles * tower.image_size**2)

    def with_start_token(self, text: str, start_token: str) -> str:
        """As it was trained: any images that lead the prompt, and then the start token."""
        if start_token in text:
            return text
        position = 0
        while text.startswith(self.placeholder, position):
            position += len(self.placeholder)
        return text[:position] + start_token + text[position:]

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        states = model.vision_model(**pixels).last_hidden_state
        rows: torch.Tensor = model.multi_modal_projector(states)
        return rows.flatten(0, -2)

    def keys_and_values(self, model: Any, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for layer in model.language_model.layers:
            if hasattr(layer, "cross_attn"):
                attention = layer.cross_attn
                heads = attention.k_proj(rows).unflatten(1, (-1, attention.head_dim))
                keys = attention.k_norm(heads).flatten(1)
                yield torch.cat([keys, attention.v_proj(rows)], dim=1).float()
