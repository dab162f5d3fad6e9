"""Idefics3 and SmolVLM: a grid of tiles, each with a label, and then the whole image."""

from typing import Any

from PIL import Image

from lorakit.models.vision.families.base import Layout, TilePixels, VisionFamily

_SEPARATOR = "<fake_token_around_image>"


class Idefics3(VisionFamily):
    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        inputs = self._process([[image]], return_row_col_info=True, **self._splitting(image))
        # Copies, so that each tile's memory goes when it is encoded.
        tiles = [{"pixel_values": tile[None, None].clone()} for tile in inputs["pixel_values"][0]]
        tower = self._config.vision_config
        tokens = (tower.image_size // tower.patch_size) ** 2 // self._config.scale_factor**2
        rows = int(inputs["rows"][0][0])
        columns = int(inputs["cols"][0][0])
        text = _spell(self.placeholder * tokens, rows, columns)
        return Layout(text, (tokens,) * len(tiles)), tiles

    def resized_pixels(self, width: int, height: int) -> int:
        return int(self._processor.size["longest_edge"] ** 2)

    def _splitting(self, image: Image.Image) -> dict[str, Any]:
        """Options for the processor that give the most detail within `max_tiles`."""
        if self._max_tiles is None:
            return {}
        tile_side = self._processor.max_image_size["longest_edge"]
        default_edge = self._processor.size["longest_edge"]
        whole_tiles = range(default_edge // tile_side * tile_side, tile_side, -tile_side)
        for edge in (default_edge, *whole_tiles):
            options = {"size": {"longest_edge": edge}}
            counts = self._processor.get_number_of_image_patches(image.height, image.width, options)
            if counts[0] <= self._max_tiles:
                return options
        return {"do_image_splitting": False}


def _spell(tile: str, rows: int, columns: int) -> str:
    text = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            text += f"{_SEPARATOR}<row_{row}_col_{column}>{tile}"
        text += "\n"
    if rows:
        text += "\n"
    return f"{text}{_SEPARATOR}<global-img>{tile}{_SEPARATOR}"
