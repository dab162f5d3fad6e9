"""From an image file or a Pillow image to upright RGB pixels.

The largest image takes 256 MB once decoded. Work on its pixels goes strip by strip, so that it
is not copied whole for each stage.
"""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lorakit.base.errors import RequestError, first_line
from lorakit.models.vision.sources import ImageSource, read_file

MAX_PIXELS = 64_000_000
# Pillow opens others too, but some of those run an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_JPEG_FORMATS = ("JPEG", "MPO")  # an MPO is a phone's JPEG, with more frames after it
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_STRIP_PIXELS = 2**20
_THUMBNAIL_SIDE = 128
_TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down."


@dataclass(frozen=True)
class ImageFile:
    data: bytes
    mime_type: str
    size: tuple[int, int]  # once upright


def check_file(name: str, given: object) -> ImageFile:
    """Read an image file, and refuse now whatever a request would refuse later."""
    data = read_file(name, given)
    image = _open(name, data)
    if image.format not in _JPEG_FORMATS:
        return ImageFile(data, Image.MIME[str(image.format)], decode(name, data).size)
    width, height = image.size
    with _refusing(name):
        if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
            width, height = height, width
        # At an eighth of the size, the decoder still reads the whole file and finds any damage.
        # The pixels are not those of a full image scaled down, so a model is never given them.
        image.draft(None, (1, 1))
        ImageOps.exif_transpose(image, in_place=True)
    return ImageFile(data, "image/jpeg", (width, height))


def read_size(name: str, source: ImageSource) -> tuple[int, int]:
    """From the header alone, so that an image can be judged before it takes any memory."""
    return _open(name, source).size


def decode(name: str, source: ImageSource) -> Image.Image:
    """Never the source itself, so that a caller may go on drawing on its own image."""
    image = _open(name, source)
    with _refusing(name):
        if image is source:
            return _as_rgb(ImageOps.exif_transpose(image))
        try:
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
        except BaseException:
            image.close()  # or the traceback would hold the pixels for as long as the error lives
            raise


def digest_of(pixels: Image.Image) -> bytes:
    """Covers the size and the pixels, however they were stored."""
    digest = hashlib.sha256(repr(pixels.size).encode())
    for _, strip in _strips(pixels):
        digest.update(strip.tobytes())
    return digest.digest()


def thumbnail_of(pixels: Image.Image) -> bytes:
    """A small JPEG."""
    scale = min(1.0, _THUMBNAIL_SIDE / max(pixels.size))
    width = max(1, round(pixels.width * scale))
    height = max(1, round(pixels.height * scale))
    file = io.BytesIO()
    pixels.resize((width, height), reducing_gap=2).save(file, "JPEG", quality=80)
    return file.getvalue()


def _open(name: str, source: ImageSource) -> Image.Image:
    if isinstance(source, bytes):
        with _refusing(name):
            source = Image.open(io.BytesIO(source), formats=_FORMATS)
    width, height = source.size
    if width * height == 0:
        raise RequestError(f"{name}, of {width} x {height}, is empty.")
    if width * height > MAX_PIXELS:
        raise RequestError(f"{name}, of {width} x {height}, {_TOO_LARGE}")
    return source


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"{name} {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise RequestError(f"{name} is damaged, or in none of the formats {formats}.") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise RequestError(f"{name} is damaged or cut short: {first_line(error)}.") from None


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Runs of whole rows, each with the number of its first row."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_eight_bits(image)
    if image.has_transparency_data:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    result = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        white = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(white, strip.convert("RGBA")).convert("RGB"), (0, top))
    return result


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit grey to white."""
    scale = 255 / _white_level(image)
    result = Image.new("L", image.size)
    for top, strip in _strips(image):
        values = (_grey_values(strip) * scale).round().clip(0, 255)
        result.paste(Image.fromarray(values.astype(np.uint8)), (0, top))
    return result


def _white_level(image: Image.Image) -> int:
    if image.mode.startswith("I;16"):
        return 65535
    # The 32-bit modes state no range, so their values must tell.
    brightest = max(_grey_values(strip).max() for _, strip in _strips(image))
    if brightest > 255:
        return 65535
    return 1 if image.mode == "F" and brightest <= 1 else 255


def _grey_values(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, dtype=np.float32))
