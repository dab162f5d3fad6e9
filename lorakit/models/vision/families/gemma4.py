"""Gemma 4: the whole image at its own shape, scaled to the processor's number of tokens."""

from PIL import Image

from lorakit.models.vision.families.base import Layout, TilePixels, VisionFamily


class Gemma4(VisionFamily):
    unused_parts = ("audio_tower", "embed_audio")
    token_types_input = "mm_token_type_ids"

    @property
    def longest_run(self) -> int:
        """Only the larger models let an image's tokens see each other."""
        is_bidirectional = self._config.text_config.use_bidirectional_attention == "vision"
        return int(self._processor.max_soft_tokens) if is_bidirectional else 0

    def cut(self, image: Image.Image) -> tuple[Layout, list[TilePixels]]:
        config = self._config
        inputs = self._process([image])
        tokens = int(inputs["num_soft_tokens_per_image"][0])
        text = self._spell(config.boi_token_id) + self._image_token * tokens + self._spell(config.eoi_token_id)
        # The rest is padding, which only a batch of images needs.
        patches = tokens * config.vision_config.pooling_kernel_size**2
        tile = {name: inputs[name][:, :patches] for name in ("pixel_values", "image_position_ids")}
        return Layout(text, (tokens,)), [tile]

    def resized_pixels(self, width: int, height: int) -> int:
        processor = self._processor
        return int(processor.max_soft_tokens * (processor.patch_size * processor.pooling_kernel_size) ** 2)
