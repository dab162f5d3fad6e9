"""Qwen2.5-VL: the whole image at its own shape, with a rotary position for each row and column."""

from PIL import Image

from lorakit.models.vision.families.base import (
    Layout,
    TilePixels,
    VisionFamily,
    within_aspect_ratio,
)

# Qwen has no tiles, so this area counts as one.
_TILE_PIXELS = 448 * 448


class Qwen25VL(VisionFamily):
    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        size = within_aspect_ratio(image)
        if size != image.size:
            image = image.resize(size)
        smallest, largest = self._area_bounds()
        inputs = self._process([image], size={"shortest_edge": smallest, "longest_edge": largest})
        patches = inputs["image_grid_thw"][0, 1:]
        rows, columns = (patches // self._config.vision_config.spatial_merge_size).tolist()
        tokens = rows * columns
        tile = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        return Layout(self.placeholder * tokens, (tokens,), grid=(rows, columns)), [tile]

    def resized_pixels(self, width: int, height: int) -> int:
        smallest, largest = self._area_bounds()
        return min(max(width * height, smallest), largest)

    def _area_bounds(self) -> tuple[int, int]:
        """The processor calls these edges, but they are areas."""
        smallest = self._processor.size["shortest_edge"]
        largest = self._processor.size["longest_edge"]
        if self._max_tiles:
            largest = min(largest, self._max_tiles * _TILE_PIXELS)
        return min(smallest, largest), largest
