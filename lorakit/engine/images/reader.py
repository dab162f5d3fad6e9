"""Decodes a request's images and cuts them into tiles. Runs on the caller's thread."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from lorakit.base.errors import RequestError, first_line
from lorakit.engine.images.prompt import PromptImage
from lorakit.models.vision.decoding import decode, digest_of, read_size, thumbnail_of
from lorakit.models.vision.sources import MAX_IMAGES, ImageSource, read_source

if TYPE_CHECKING:
    from lorakit.models.vision.families.base import Layout, TilePixels
    from lorakit.models.vision.vision import Vision

_MAX_REMEMBERED = 1024
# Beyond this, requests that wait keep only their files, and are cut again when their turn comes.
_MAX_WAITING_TILE_BYTES = 256 * 2**20

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _KnownFile:
    digest: bytes
    thumbnail: bytes
    layout: "Layout"


class _Recent(Generic[_Value]):
    """The latest values by digest. The salt hides one client's images from another's timing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[tuple[bytes, str | None], _Value] = OrderedDict()

    def get(self, digest: bytes, salt: str | None) -> _Value | None:
        with self._lock:
            if (digest, salt) in self._values:
                self._values.move_to_end((digest, salt))
            return self._values.get((digest, salt))

    def put(self, digest: bytes, salt: str | None, value: _Value) -> None:
        with self._lock:
            self._values[digest, salt] = value
            if len(self._values) > _MAX_REMEMBERED:
                self._values.popitem(last=False)


class ImageReader:
    """A second question on an image seldom needs its pixels, so what the first found is kept."""

    def __init__(self, vision: "Vision") -> None:
        self._vision = vision
        self._files: _Recent[_KnownFile] = _Recent()  # by their bytes, to save decoding
        self._layouts: _Recent[Layout] = _Recent()  # by their pixels, to save cutting
        self._waiting_lock = threading.Lock()
        self._waiting: weakref.WeakSet[PromptImage] = weakref.WeakSet()

    def read(
        self,
        given: list[object],
        salt: str | None,
        cancelled: threading.Event,
    ) -> list[PromptImage]:
        if len(given) > MAX_IMAGES:
            raise RequestError(
                f"A request takes at most {MAX_IMAGES} images, and this one has {len(given)}.",
            )
        return [self._read(index, each, salt, cancelled) for index, each in enumerate(given)]

    def _read(
        self,
        index: int,
        given: object,
        salt: str | None,
        cancelled: threading.Event,
    ) -> PromptImage:
        name = f"Image {index}"
        source = read_source(name, given)
        size = read_size(name, source)
        if not isinstance(source, bytes):
            with self._vision.claim_pixels(size, cancelled):
                return self._prepare(index, source, salt)

        file_digest = hashlib.sha256(source).digest()
        known = self._files.get(file_digest, salt)
        if known is None:
            with self._vision.claim_pixels(size, cancelled):
                known = self._files.get(file_digest, salt)  # another request may have read it since
                if known is None:
                    image = self._prepare(index, source, salt)
                    known = _KnownFile(image.digest, image.thumbnail, image.layout)
                    self._files.put(file_digest, salt, known)
                    return image
        return PromptImage(index, source, known.digest, known.thumbnail, known.layout)

    def _prepare(self, index: int, source: ImageSource, salt: str | None) -> PromptImage:
        """The decoded pixels of a file live no longer than this call."""
        pixels = decode(f"Image {index}", source)
        digest = digest_of(pixels)
        layout = self._layouts.get(digest, salt)
        tiles: list[TilePixels] = []
        if layout is None:
            try:
                layout, tiles = self._vision.family.cut(pixels)
            except (ValueError, ArithmeticError) as error:
                raise RequestError(
                    f"The model's processor refused image {index}: {first_line(error)}.",
                ) from error
            self._vision.warn_if_slow(layout)
            self._layouts.put(digest, salt, layout)
        kept = source if isinstance(source, bytes) else pixels
        image = PromptImage(index, kept, digest, thumbnail_of(pixels), layout)
        if tiles:
            self._keep_if_room(image, tiles)
        return image

    def _keep_if_room(self, image: PromptImage, tiles: list["TilePixels"]) -> None:
        with self._waiting_lock:
            if sum(each.pixel_bytes for each in self._waiting) <= _MAX_WAITING_TILE_BYTES:
                image.pixels = dict(enumerate(tiles))
                self._waiting.add(image)
