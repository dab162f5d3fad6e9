"""The half of a model that sees."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from lorakit.backends.protocol import ImageMemory
from lorakit.base.batch import Terms
from lorakit.base.errors import ModelError, OptionError, first_line, warn
from lorakit.base.hub import Repository
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.decoder import Decoder
from lorakit.models.packing import Packer
from lorakit.models.vision.families import FAMILIES, Family, Layout, TilePixels
from lorakit.models.vision.tower import Tower

_SLOW_TILE_TOKENS = 1024


def read_family(repository: Repository, config: Any, tokenizer: PreTrainedTokenizerBase, tiles: int | None) -> Family:
    try:
        # Left to choose, transformers gives other pixels wherever torchvision happens to be installed.
        processor = repository.open_as(AutoImageProcessor, backend="pil")
        placeholder = tokenizer.convert_ids_to_tokens(config.image_token_id)
        if not isinstance(placeholder, str):
            raise ModelError(f"its tokenizer lacks the image token {config.image_token_id}")
        return FAMILIES[config.model_type](config, processor, placeholder, tiles)
    except OptionError:
        raise
    except Exception as error:
        raise ModelError(f"{repository.name} cannot take images: {first_line(error)}.") from error


class Vision:
    def __init__(self, family: Family, config: Any, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self.family = family
        self.token: int = config.image_token_id
        self._backend, spec = decoder.backend, decoder.spec
        packer = Packer(
            replace(spec, quantized=False), checkpoint, self._backend, first_site=len(decoder.modules.targets)
        )
        self._tower = Tower(config, checkpoint, packer, self._backend)
        own = packer.modules().targets
        sites = frozenset(target.site for target in own.values())
        self.modules = replace(decoder.modules, targets={**decoder.modules.targets, **own}, image_sites=sites)
        self.weight_bytes = packer.bytes + self._tower.torch_bytes
        self._cross_layers = spec.cross_layers
        self._memory_shape = replace(spec.cache_shape, layers=len(spec.cross_layers))
        # What cross-attention sees of one image, padding included.
        tower = config.vision_config
        patches = (tower.image_size // tower.patch_size) ** 2 + 1 if family.cross_attends else 0
        self.memory_tokens: int = patches and patches * tower.max_num_tiles
        self.memory_bytes = self.memory_tokens * self._memory_shape.token_bytes(self._backend.dtype)

    def warn_if_slow(self, layout: Layout) -> None:
        if self._backend.device.type == "cpu" and any(layout.grid) and layout.tile_tokens[0] > _SLOW_TILE_TOKENS:
            warn(
                f"An image of over {_SLOW_TILE_TOKENS} tokens is encoded in one step, which on a CPU can hold up "
                "every request for minutes. max_image_tiles=4 scales images down to that."
            )

    def seen_tokens(self, layout: Layout) -> int:
        """How many of an image's `memory_tokens` are not padding."""
        return round(layout.seen_share * self.memory_tokens)

    def encode(self, pixels: TilePixels, terms: Terms) -> torch.Tensor:
        """One tile's rows, in float32. Alone, so that its bits depend on no other."""
        placed = {name: tensor.to(self._backend.device) for name, tensor in pixels.items()}
        placed["pixel_values"] = placed["pixel_values"].to(self._tower.dtype)
        with self._tower.adapted(terms) as model:
            # A copy, since the backend's result is a view of a far larger buffer.
            return self.family.encode(model, placed).float().clone(memory_format=torch.contiguous_format)

    def memorise(self, images: list[torch.Tensor], seen: list[int], terms: Terms) -> ImageMemory:
        """Cross-attention's keys and values. All padding goes last, so that any run of images is one range."""
        pairs = list(zip(images, seen, strict=True))
        states = torch.cat([rows[:count] for rows, count in pairs] + [rows[count:] for rows, count in pairs])
        states, head_size = states.to(self._tower.dtype), self._memory_shape.head_size

        def keys_and_values(attention: Any) -> torch.Tensor:
            keys = attention.k_norm(attention.k_proj(states).unflatten(1, (-1, head_size))).flatten(1)
            return torch.cat([keys, attention.v_proj(states)], dim=1).float()

        with self._tower.adapted(terms) as model:
            layers = (keys_and_values(model.language_model.layers[index].cross_attn) for index in self._cross_layers)
            return self._backend.pack_image_memory(self._memory_shape, len(states), layers)
