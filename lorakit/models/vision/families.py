"""How each kind of vision model cuts an image into tiles, spells it in a prompt, and encodes a tile."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from PIL import Image

from lorakit.base.errors import ModelError, OptionError

TilePixels: TypeAlias = dict[str, torch.Tensor]

# Qwen's processor refuses a longer strip, and CLIP's would blow it up to gigabytes before it crops.
_LONGEST_STRIP = 200
# Qwen has no tiles, so a square of this side counts as one.
_QWEN_TILE_SIDE = 448


@dataclass(frozen=True)
class Layout:
    """The place that one image takes in a prompt."""

    text: str  # stands in for its placeholder
    tile_tokens: tuple[int, ...]  # how many placeholders in that text each tile fills
    grid: tuple[int, int] = (0, 0)  # with M-RoPE, the rows and columns of its tokens
    seen_share: float = 1.0  # with cross-attention, how much of the tower's output is not padding


class Family(ABC):
    """`max_tiles` is None for the processor's own choice."""

    cross_attends: ClassVar[bool] = False

    def __init__(self, config: Any, processor: Any, placeholder: str, max_tiles: int | None) -> None:
        self.placeholder = placeholder
        self._config = config
        self._processor = processor
        self._max_tiles = max_tiles

    @abstractmethod
    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]: ...

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        """[tokens, the decoder's width]"""
        rows = torch.cat(list(model.get_image_features(**pixels, return_dict=True).pooler_output)).flatten(0, -2)
        # Granite scales whatever its layers are given, where Gemma scales only what its table gives.
        return rows * float(getattr(self._config.text_config, "embedding_multiplier", 1))

    def _process(self, images: Any, **options: Any) -> Any:
        return self._processor(images, return_tensors="pt", **options)


class Idefics3(Family):
    """A grid of tiles, each with a label, and then the whole image as one more."""

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        made = self._process([[image]], return_row_col_info=True, **self._splitting(image))
        vision, edge = self._config.vision_config, "<fake_token_around_image>"
        tokens = (vision.image_size // vision.patch_size) ** 2 // self._config.scale_factor**2
        tile, rows, columns = self.placeholder * tokens, int(made["rows"][0][0]), int(made["cols"][0][0])
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "\n".join([*filter(None, ["".join(lines)]), f"{edge}<global-img>{tile}{edge}"])
        # Copies, so that each tile's memory goes when it is encoded.
        tiles = [{"pixel_values": pixels[None, None].clone()} for pixels in made["pixel_values"][0]]
        return Layout(text, (tokens,) * len(tiles)), tiles

    def _splitting(self, image: Image.Image) -> dict[str, Any]:
        """The processor's own size, or else the largest whole number of tiles along the longer side that fits."""
        if self._max_tiles is None:
            return {}
        side, own = self._processor.max_image_size["longest_edge"], self._processor.size["longest_edge"]
        for edge in (own, *range(own // side * side, side, -side)):
            options = {"size": {"longest_edge": edge}}
            if self._processor.get_number_of_image_patches(image.height, image.width, options)[0] <= self._max_tiles:
                return options
        return {"do_image_splitting": False}


class Llava(Family):
    """One tile, cropped from the centre."""

    def __init__(self, config: Any, processor: Any, placeholder: str, max_tiles: int | None) -> None:
        super().__init__(config, processor, placeholder, max_tiles)
        tower = config.vision_config
        if tower.model_type not in ("clip_vision_model", "siglip_vision_model"):
            raise ModelError(f"its tower is {tower.model_type}, and lorakit knows CLIP and SigLIP there")
        has_class_token = tower.model_type == "clip_vision_model"
        drops_first = config.vision_feature_select_strategy == "default"
        self._tokens: int = (tower.image_size // tower.patch_size) ** 2 + has_class_token - drops_first

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        width, height = _shortened(image)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        pixels = self._process([image.crop((left, top, left + width, top + height))])["pixel_values"]
        return Layout(self.placeholder * self._tokens, (self._tokens,)), [{"pixel_values": pixels}]


class Qwen(Family):
    """The whole image at its own shape, with a rotary position for each row and column."""

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        least, most = self._processor.size["shortest_edge"], self._processor.size["longest_edge"]  # both are areas
        most = min(most, self._max_tiles * _QWEN_TILE_SIDE**2) if self._max_tiles else most
        size = {"shortest_edge": min(least, most), "longest_edge": most}
        made = self._process([image.resize(_shortened(image))], size=size)
        rows, columns = (made["image_grid_thw"][0, 1:] // self._config.vision_config.spatial_merge_size).tolist()
        pixels = {name: made[name] for name in ("pixel_values", "image_grid_thw")}
        return Layout(self.placeholder * (rows * columns), (rows * columns,), (rows, columns)), [pixels]


class Mllama(Family):
    """One token in the prompt. Its tiles attend to each other, so they are encoded as one, padding included."""

    cross_attends = True

    def __init__(self, config: Any, processor: Any, placeholder: str, max_tiles: int | None) -> None:
        super().__init__(config, processor, placeholder, max_tiles)
        if max_tiles is not None and max_tiles < (tiles := config.vision_config.max_num_tiles):
            raise OptionError(f"max_image_tiles cannot be {max_tiles}: Mllama's tower always computes {tiles}.")

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        made = self._process([[image]])
        pixels = {name: made[name] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}
        used = made["aspect_ratio_mask"]
        return Layout(self.placeholder, (1,), seen_share=int(used.sum()) / used.numel()), [pixels]

    def encode(self, model: Any, pixels: TilePixels) -> torch.Tensor:
        rows: torch.Tensor = model.multi_modal_projector(model.vision_model(**pixels).last_hidden_state)
        return rows.flatten(0, -2)


FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "qwen2_5_vl": Qwen,
    "mllama": Mllama,
}


def _shortened(image: Image.Image) -> tuple[int, int]:
    return min(image.width, _LONGEST_STRIP * image.height), min(image.height, _LONGEST_STRIP * image.width)
