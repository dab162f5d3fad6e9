"""Finds the tokens that a request's images fill. Runs on the caller's thread."""

import hashlib
import threading
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from lorakit.base.errors import RequestError
from lorakit.engine.images.prompt import (
    EVERY_POSITION,
    PromptImage,
    PromptImages,
    Tile,
    VisibleRange,
)
from lorakit.engine.images.reader import ImageReader
from lorakit.lora.memory import Lease

if TYPE_CHECKING:
    from lorakit.models.vision.vision import Vision


class ImagePlacer:
    """A prompt goes through `check_text`, `read` and `expand`, and each answer through `place`."""

    def __init__(self, vision: "Vision") -> None:
        self.token = vision.token
        self._vision = vision
        self._placeholder = vision.family.placeholder
        self._reader = ImageReader(vision)

    def check_text(self, text: str, images: int) -> None:
        found = text.count(self._placeholder)
        if found != images:
            raise RequestError(
                f"The prompt has {found} of {self._placeholder}, for {images} images. Each image "
                "needs one: chat writes them if its template knows images, so leave them out of "
                "messages. For generate, write them in."
            )

    def read(
        self,
        given: list[object],
        salt: str | None,
        cancelled: threading.Event,
    ) -> list[PromptImage]:
        """May wait for other requests' images to be decoded, until `cancelled` is set."""
        return self._reader.read(given, salt, cancelled)

    def expand(self, text: str, images: list[PromptImage], start_token: str | None) -> str:
        """Put each image's run of tokens in the place of its one placeholder."""
        if start_token:
            text = self._vision.family.with_start_token(text, start_token)
        expanded, *pieces = text.split(self._placeholder)
        for image, piece in zip(images, pieces, strict=True):
            expanded += image.layout.text + piece
        return expanded

    def place(
        self, tokens: list[int], images: list[PromptImage], lease: Lease | None, salt: str | None
    ) -> PromptImages | None:
        positions = [position for position, token in enumerate(tokens) if token == self.token]
        needed = sum(sum(image.layout.tile_tokens) for image in images)
        if len(positions) != needed:
            raise RequestError(
                f"The prompt has {len(positions)} image tokens, and its images fill {needed}.",
            )
        if not images:
            return None
        adapter = lease.digest if lease and lease.sees_images else None
        # A salt keeps one client's speed from showing which images another has sent.
        tiles = _place_tiles(images, positions, key_suffix=repr((salt, adapter)).encode())
        if self._vision.pins_whole_answer:
            visible_ranges = self._visible_ranges(images)
            return PromptImages(images, [self._memory_tile(tiles)], visible_ranges=visible_ranges)
        if images[0].layout.grid:
            return PromptImages(images, tiles, rotary=_rotary_positions(tiles, len(tokens)))
        if self._vision.family.longest_run:
            _require_apart(tiles)
            return PromptImages(images, tiles, bidirectional=True)
        return PromptImages(images, tiles)

    def _visible_ranges(self, images: list[PromptImage]) -> list[VisibleRange]:
        """Text sees the latest run of neighbouring images. Before the first, it sees all."""
        everything = len(images) * self._vision.family.memory_tokens
        ranges = [VisibleRange(0, 0, everything, precedes_images=True)]
        first = stop = 0
        previous_position = None
        for image in images:
            if previous_position != image.position - 1:
                first = stop
            stop += image.layout.visible_tokens
            ranges.append(VisibleRange(image.position, first, stop))
            previous_position = image.position
        return ranges

    def _memory_tile(self, tiles: list[Tile]) -> Tile:
        """Cross-attention's keys and values, which are made from all of the images."""
        parts = tuple(Tile(tile.key, EVERY_POSITION, tile.image) for tile in tiles)
        key = hashlib.sha256(b"memory" + b"".join(tile.key for tile in tiles)).digest()
        nbytes = len(tiles) * self._vision.memory_bytes
        return Tile(key, EVERY_POSITION, None, parts=parts, nbytes=nbytes)


def _place_tiles(images: list[PromptImage], positions: list[int], key_suffix: bytes) -> list[Tile]:
    tiles = []
    remaining = iter(positions)
    for image in images:
        for index, count in enumerate(image.layout.tile_tokens):
            filled = list(islice(remaining, count))
            length = image.layout.run_tokens or count
            runs = tuple(range(filled[first], filled[first + length - 1] + 1) for first in range(0, count, length))
            if any(len(run) != length for run in runs):
                raise RequestError(
                    f"The tokens of image {image.index} are split by others. Give the prompt as text.",
                )
            if index == 0:
                image.position = filled[0]
            key = hashlib.sha256(b"tile" + image.digest + index.to_bytes(4) + key_suffix).digest()
            tiles.append(Tile(key, range(filled[0], filled[-1] + 1), image, index, runs=runs))
    return tiles


def _require_apart(tiles: list[Tile]) -> None:
    """transformers would take two neighbouring images for one, and let the first see the second."""
    if any(first.positions.stop == second.positions.start for first, second in pairwise(tiles)):
        raise RequestError("The tokens of two images have no other between them. Give the prompt as text.")


def _rotary_positions(tiles: list[Tile], length: int) -> list[int]:
    """M-RoPE's time, row and column for each token of the prompt, in one flat list.

    A token of text has the same number on all three axes. The tokens of an image share a time, and
    count their rows and columns from it. The text after it goes on from the furthest of those.
    """
    rotary: list[int] = []
    time = 0

    def add_text_until(position: int) -> None:
        nonlocal time
        for _ in range(position - len(rotary) // 3):
            rotary.extend((time, time, time))
            time += 1

    for tile in tiles:
        assert tile.image is not None and tile.image.layout.grid is not None  # noqa: PT018
        add_text_until(tile.positions.start)
        rows, columns = tile.image.layout.grid
        for row in range(rows):
            for column in range(columns):
                rotary.extend((time, time + row, time + column))
        time += max(rows, columns)
    add_text_until(length)
    return rotary
