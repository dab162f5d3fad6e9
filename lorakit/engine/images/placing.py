"""Reads a request's images and finds their tokens. Runs on the caller's thread."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from itertools import islice
from typing import TYPE_CHECKING

from lorakit.base.errors import RequestError, first_line
from lorakit.engine.images.prompt import EVERY_POSITION, PromptImage, PromptImages, Sight, Tile
from lorakit.lora.memory import Lease
from lorakit.models.vision.pictures import MOST_IMAGES, read_picture

if TYPE_CHECKING:
    from lorakit.models.vision.families import Layout
    from lorakit.models.vision.vision import Vision

_MOST_LAYOUTS = 1024
# Beyond this, requests that wait keep only their files, and are cut again when their turn comes.
_WAITING_PIXEL_BYTES = 256 * 2**20


class ImagePlacer:
    def __init__(self, vision: "Vision") -> None:
        self.token = vision.token
        self._vision = vision
        self._placeholder = vision.family.placeholder
        self._lock = threading.Lock()
        # Cutting is slow, and a second question on an image seldom needs its pixels.
        self._layouts: OrderedDict[tuple[bytes, str | None], Layout] = OrderedDict()
        self._waiting: weakref.WeakSet[PromptImage] = weakref.WeakSet()

    def read(self, given: list[object], salt: str | None) -> list[PromptImage]:
        if len(given) > MOST_IMAGES:
            raise RequestError(f"A request takes at most {MOST_IMAGES} images, and this one has {len(given)}.")
        return [self._read(index, each, salt) for index, each in enumerate(given)]

    def check_text(self, text: str, images: int) -> None:
        if (found := text.count(self._placeholder)) != images:
            raise RequestError(
                f"The prompt has {found} of {self._placeholder}, for {images} images. Each image needs one: chat "
                "writes them if its template knows images, so leave them out of messages. For generate, write them in."
            )

    def expand(self, text: str, images: list[PromptImage], start_token: str | None) -> str:
        if self._vision.family.cross_attends and start_token and start_token not in text:
            rest = text
            while rest.startswith(self._placeholder):  # as Mllama was trained: first images, then the start
                rest = rest.removeprefix(self._placeholder)
            text = text.removesuffix(rest) + start_token + rest
        first, *later = text.split(self._placeholder)
        return first + "".join(image.layout.text + piece for image, piece in zip(images, later, strict=True))

    def place(
        self, tokens: list[int], images: list[PromptImage], lease: Lease | None, salt: str | None
    ) -> PromptImages | None:
        positions = [position for position, token in enumerate(tokens) if token == self.token]
        if len(positions) != (needed := sum(sum(image.layout.tile_tokens) for image in images)):
            raise RequestError(f"The prompt has {len(positions)} image tokens, and its images fill {needed}.")
        if not images:
            return None
        # A salt keeps one client's speed from showing which images another has sent.
        context = repr((salt, lease.digest if lease and lease.sees_images else None)).encode()
        tiles = _tiles(images, positions, context)
        if self._vision.family.cross_attends:
            return self._cross_attending(images, tiles)
        return PromptImages(images, tiles, _rotary(tiles, len(tokens)) if any(images[0].layout.grid) else [])

    def _read(self, index: int, given: object, salt: str | None) -> PromptImage:
        picture, pixels = read_picture(name := f"Image {index}", given)
        with self._lock:
            if layout := self._layouts.get(key := (picture.digest, salt)):
                self._layouts.move_to_end(key)
                return PromptImage(index, picture, layout, {})
        try:
            layout, tiles = self._vision.family.cut(pixels)
        except (ValueError, ArithmeticError) as error:
            raise RequestError(f"The model's processor refused {name.lower()}: {first_line(error)}.") from error
        self._vision.warn_if_slow(layout)
        image = PromptImage(index, picture, layout, dict(enumerate(tiles)))
        with self._lock:
            self._layouts[key] = layout
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.popitem(last=False)
            waiting = (tile for each in self._waiting for tile in list(each.pixels.values()))
            if sum(tile["pixel_values"].nbytes for tile in waiting) > _WAITING_PIXEL_BYTES:
                image.pixels = {}
            else:
                self._waiting.add(image)
        return image

    def _cross_attending(self, images: list[PromptImage], tiles: list[Tile]) -> PromptImages:
        """Text sees the latest run of neighbouring images. What precedes the first sees all, padding too."""
        sights = [Sight(0, 0, len(images) * self._vision.memory_tokens, precedes_images=True)]
        first = stop = 0
        for before, image in zip([None, *images], images, strict=False):
            first = first if before and before.position + 1 == image.position else stop
            stop += self._vision.seen_tokens(image.layout)
            sights.append(Sight(image.position, first, stop))
        parts = tuple(Tile(tile.key, EVERY_POSITION, tile.image) for tile in tiles)
        key = hashlib.sha256(b"memory" + b"".join(tile.key for tile in tiles)).digest()
        memory = Tile(key, EVERY_POSITION, None, parts=parts, nbytes=len(images) * self._vision.memory_bytes)
        return PromptImages(images, [memory], sights=sights)


def _tiles(images: list[PromptImage], positions: list[int], context: bytes) -> list[Tile]:
    tiles, remaining = [], iter(positions)
    for image in images:
        for index, count in enumerate(image.layout.tile_tokens):
            own = list(islice(remaining, count))
            if own[-1] - own[0] != count - 1:
                raise RequestError(f"The tokens of image {image.index} are split by others. Give the prompt as text.")
            key = hashlib.sha256(b"tile" + image.picture.digest + index.to_bytes(4) + context).digest()
            tiles.append(Tile(key, range(own[0], own[-1] + 1), image, index))
            image.position = image.position if index else own[0]
    return tiles


def _rotary(tiles: list[Tile], length: int) -> list[int]:
    """An image's tokens share a time, and count rows and columns from it. Text goes on from the furthest."""
    rotary: list[int] = []
    following = 0
    for tile in [*tiles, None]:
        text = (tile.positions.start if tile else length) - len(rotary) // 3
        rotary += (position for position in range(following, following + text) for _ in range(3))
        time = following + text
        rows, columns = tile.image.layout.grid if tile and tile.image else (0, 0)
        rotary += (
            axis for row in range(rows) for column in range(columns) for axis in (time, time + row, time + column)
        )
        following = time + max(rows, columns)
    return rotary
