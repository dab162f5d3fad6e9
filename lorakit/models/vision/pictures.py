"""From a Pillow image, a path, bytes or a data URL to upright RGB pixels."""

import base64
import binascii
import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lorakit.base.checks import as_path
from lorakit.base.errors import RequestError, first_line

MOST_IMAGES = 16
MOST_BYTES = 20 * 2**20
MOST_PIXELS = 64_000_000
# Pillow opens others too, but some of those run an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_THUMBNAIL_SIDE = 128


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes  # of its size and pixels, however they were stored
    thumbnail: bytes  # a JPEG
    source: bytes | Image.Image  # in case it must be encoded again. A file is kept compressed

    def pixels(self) -> Image.Image:
        return _decode("The image", self.source) if isinstance(self.source, bytes) else self.source


def read_picture(name: str, given: object) -> tuple[Picture, Image.Image]:
    source = given if isinstance(given, Image.Image) else _file_bytes(name, given)
    image = _decode(name, source)
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return Picture(digest.digest(), _thumbnail(image), source if isinstance(source, bytes) else image), image


def _file_bytes(name: str, given: object) -> bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        data = bytes(given)
    elif isinstance(given, str) and given[:5].lower() == "data:":
        data = _data_url_bytes(name, given)
    elif isinstance(given, str) and given.lower().startswith(("http://", "https://")):
        raise RequestError(f"{name} is a web address, and the engine fetches nothing. Give its bytes or a data URL.")
    elif isinstance(given, str | os.PathLike):
        data = _path_bytes(name, as_path(given))
    else:
        raise RequestError(f"{name} must be a Pillow image, a path, bytes or a data URL, not {type(given).__name__}.")
    if len(data) > MOST_BYTES:
        raise RequestError(f"{name} is over the limit of {MOST_BYTES // 2**20} MiB. Compress it, or scale it down.")
    return data


def _data_url_bytes(name: str, url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode("".join(payload[: 2 * MOST_BYTES].split()), validate=True)
    except (binascii.Error, ValueError):
        pass
    raise RequestError(f"{name} is not a valid data URL. It must read data:image/png;base64,... or the like.")


def _path_bytes(name: str, path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device might never end
            raise OSError("It is not a file")
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise RequestError(f"{name} ({str(path)[:200]}) cannot be read: {first_line(error)}.") from None


def _decode(name: str, source: bytes | Image.Image) -> Image.Image:
    """Always a copy, so that the caller may go on drawing on its own."""
    too_large = f"is over the limit of {MOST_PIXELS // 10**6} million pixels. Scale it down."
    try:
        # This reads only the header, so the size is judged before any memory is taken.
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        if 0 < image.width * image.height <= MOST_PIXELS:
            return _as_rgb(ImageOps.exif_transpose(image))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"{name} {too_large}") from None
    except UnidentifiedImageError:
        raise RequestError(f"{name} is damaged, or in none of the formats {', '.join(_FORMATS)}.") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise RequestError(f"{name} is damaged or cut short: {first_line(error)}.") from None
    raise RequestError(f"{name}, of {image.width} x {image.height}, {too_large if min(image.size) else 'is empty.'}")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to white. Its 32-bit modes state no range, so their values must tell."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
    if image.mode == "F" and values.max() <= 1:
        white = 1
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _thumbnail(image: Image.Image) -> bytes:
    scale = min(1.0, _THUMBNAIL_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image.resize(size, reducing_gap=2).save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()
