"""From a path, a data URL or bytes to the bytes of an image file."""

import base64
import os
from pathlib import Path
from typing import TypeAlias

from PIL import Image

from lorakit.base.checks import as_path
from lorakit.base.errors import Detail, RequestError, first_line

MAX_IMAGES = 16  # in one request
MAX_FILE_BYTES = 20 * 2**20

# A file that is still compressed, or a Pillow image.
ImageSource: TypeAlias = bytes | Image.Image


def read_source(name: str, given: object) -> ImageSource:
    """`name` is what errors call the image."""
    if isinstance(given, Image.Image):
        return given
    return read_file(name, given)


def read_file(name: str, given: object) -> bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        data = bytes(given)
    elif _has_scheme(given, "data:"):
        data = _read_data_url(name, str(given))
    elif _has_scheme(given, "http://", "https://"):
        raise RequestError(
            f"{name} is a web address, and the engine fetches nothing. Give its bytes or a data URL.",
        )
    elif isinstance(given, str | os.PathLike):
        data = _read_path(name, as_path(given))
    else:
        kind = type(given).__name__
        raise RequestError(
            f"{name} must be a Pillow image, a path, bytes or a data URL, not {kind}.",
        )
    if len(data) > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES // 2**20} MiB"
        raise RequestError(f"{name} is over the limit of {limit}. Compress it, or scale it down.")
    return data


def _has_scheme(given: object, *schemes: str) -> bool:
    return isinstance(given, str) and given[:10].lower().startswith(schemes)


def _read_data_url(name: str, url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().endswith(";base64"):
        # This much is over the limit however it is wrapped, so the rest need not be decoded.
        lines = payload[: 2 * MAX_FILE_BYTES].split()
        try:
            return base64.b64decode("".join(lines), validate=True)
        except ValueError:
            pass
    raise RequestError(
        f"{name} is not a valid data URL. It must read data:image/png;base64,... or the like.",
    )


def _read_path(name: str, path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device might never end
            raise OSError("It is not a file")
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        shown = Detail(str(path)[:200], public="a file")
        raise RequestError(f"{name} (", shown, f") cannot be read: {first_line(error)}.") from None
