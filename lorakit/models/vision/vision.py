"""The half of a model that turns images into inputs for the decoder."""

import threading
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from lorakit.backends.protocol import ImageMemory
from lorakit.base.batch import Terms
from lorakit.base.errors import Detail, ModelError, OptionError, first_line, warn
from lorakit.base.hub import Repository
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.decoder import Decoder
from lorakit.models.packing import Packer
from lorakit.models.vision.budget import PIXEL_BUDGET
from lorakit.models.vision.decoding import decode, read_size
from lorakit.models.vision.families import VISION_FAMILIES
from lorakit.models.vision.families.base import Layout, TilePixels, VisionFamily
from lorakit.models.vision.sources import ImageSource
from lorakit.models.vision.tower import Tower

_SLOW_TILE_TOKENS = 1024
# The processor holds a resized pixel as several copies in floats, and a decoded one in bytes.
_RESIZED_PIXEL_WEIGHT = 4


def read_family(
    repository: Repository, config: Any, tokenizer: PreTrainedTokenizerBase, max_tiles: int | None
) -> VisionFamily:
    try:
        # Left to choose, transformers gives other pixels wherever torchvision is installed.
        processor = repository.open_as(AutoImageProcessor, backend="pil")
        return VISION_FAMILIES[config.model_type](config, processor, tokenizer, max_tiles)
    except OptionError:
        raise
    except Exception as error:
        cause = Detail(first_line(error))
        raise ModelError(repository.label, " cannot take images: ", cause, ".") from error


class Vision:
    def __init__(
        self,
        family: VisionFamily,
        config: Any,
        checkpoint: Checkpoint,
        decoder: Decoder,
    ) -> None:
        self.family = family
        self.token: int = config.image_token_id
        self._backend = decoder.backend
        self._memory_shape = decoder.image_memory_shape

        next_site = 1 + max(target.site for target in decoder.modules.targets.values())
        packer = Packer(checkpoint, self._backend, first_site=next_site)
        self._tower = Tower(config, family, packer)
        self.weight_bytes = packer.weight_bytes + self._tower.torch_bytes
        self.modules = replace(
            decoder.modules,
            targets={**decoder.modules.targets, **packer.targets},
            image_sites=frozenset(target.site for target in packer.targets.values()),
            unused=decoder.modules.unused | self._tower.unused,
        )

    @property
    def pins_whole_answer(self) -> bool:
        """Whether every token needs the images, as with cross-attention, or only their own rows."""
        return self._memory_shape is not None

    @property
    def memory_bytes(self) -> int:
        """The size of cross-attention's keys and values for one image."""
        if self._memory_shape is None:
            return 0
        return self.family.memory_tokens * self._backend.token_bytes(self._memory_shape)

    def claim_pixels(
        self,
        size: tuple[int, int],
        cancelled: threading.Event | None = None,
        *,
        urgent: bool = False,
    ) -> AbstractContextManager[None]:
        """Hold the share of the pixel budget that decoding and cutting such an image takes."""
        width, height = size
        resized = _RESIZED_PIXEL_WEIGHT * self.family.resized_pixels(width, height)
        return PIXEL_BUDGET.claim(width * height + resized, cancelled, urgent=urgent)

    def cut_again(self, source: ImageSource) -> list[TilePixels]:
        """For a step that needs tiles which were dropped. Every request waits for it."""
        name = "The image"
        with self.claim_pixels(read_size(name, source), urgent=True):
            if isinstance(source, bytes):
                return self.family.cut(decode(name, source))[1]
            return self.family.cut(source)[1]  # a request's own copy, which is upright already

    def warn_if_slow(self, layout: Layout) -> None:
        is_large = self.family.grows_with_image and layout.tile_tokens[0] > _SLOW_TILE_TOKENS
        if is_large and self._backend.device.type == "cpu":
            warn(
                f"An image of over {_SLOW_TILE_TOKENS} tokens is encoded in one step, which on a "
                "CPU can hold up every request for minutes. max_image_tiles=4 scales images down "
                "to that."
            )

    def encode(self, pixels: TilePixels, terms: Terms) -> torch.Tensor:
        """One tile's rows, in float32. It runs alone, so that its bits depend on no other tile."""
        inputs = {name: tensor.to(self._backend.device) for name, tensor in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._tower.dtype)
        with self._tower.adapted(terms) as model:
            rows = self.family.encode(model, inputs)
            # A copy, since the backend's result is a view of a far larger buffer.
            return rows.float().clone(memory_format=torch.contiguous_format)

    def make_memory(
        self,
        images: list[torch.Tensor],
        layouts: list[Layout],
        terms: Terms,
    ) -> ImageMemory:
        """Cross-attention's keys and values, from the tower's rows for each image."""
        assert self._memory_shape is not None
        visible = []
        padding = []
        for rows, layout in zip(images, layouts, strict=True):
            visible.append(rows[: layout.visible_tokens])
            padding.append(rows[layout.visible_tokens :])
        # All padding goes last, so that any run of images is one range of tokens.
        states = torch.cat(visible + padding).to(self._tower.dtype)
        with self._tower.adapted(terms) as model:
            layers = self.family.keys_and_values(model, states)
            return self._backend.pack_image_memory(self._memory_shape, len(states), layers)
