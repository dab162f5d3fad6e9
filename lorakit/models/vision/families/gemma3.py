"""Gemma 3: the whole image scaled to one square tile, whose tokens all see each other."""

from typing import Any

import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from lorakit.models.vision.families.base import Layout, TilePixels, VisionFamily


class Gemma3(VisionFamily):
    token_types_input = "token_type_ids"

    @property
    def placeholder(self) -> str:
        """A template writes the token that opens an image."""
        return self._spell(self._config.boi_token_id)

    @property
    def longest_run(self) -> int:
        return int(self._config.mm_tokens_per_image)

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        config = self._config
        tokens = config.mm_tokens_per_image
        text = f"\n\n{self.placeholder}{self._image_token * tokens}{self._spell(config.eoi_token_id)}\n\n"
        # transformers too crops only when the caller asks, whatever the processor's file says.
        tile = {"pixel_values": self._process([image], do_pan_and_scan=False)["pixel_values"]}
        return Layout(text, (tokens,)), [tile]

    def resized_pixels(self, width: int, height: int) -> int:
        return int(self._config.vision_config.image_size**2)

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        """The projector's own `forward` could not take an adapter's matrix."""
        projector = model.multi_modal_projector
        (patches,) = model.vision_tower(**pixels).last_hidden_state
        side = projector.patches_per_image
        pooled = avg_pool2d(patches.T.reshape(-1, side, side), projector.kernel_size)
        rows: torch.Tensor = projector.mm_input_projection(projector.mm_soft_emb_norm(pooled.flatten(1).T))
        return rows
