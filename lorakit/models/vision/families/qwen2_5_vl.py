"""Qwen2.5-VL and Qwen3.5: the whole image at its own shape, with a rotary position for each row and column."""

from PIL import Image

from lorakit.models.vision.families.base import (
    TILE_PIXELS,
    Layout,
    TilePixels,
    VisionFamily,
    within_aspect_ratio,
)


class Qwen25VL(VisionFamily):
    token_types_input = "mm_token_type_ids"
    grows_with_image = True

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
            largest = min(largest, self._max_tiles * TILE_PIXELS)
        return min(smallest, largest), largest
