"""Images in a chat. They are held as data URLs, so that a saved chat is whole and a server can be sent it."""

import base64
from pathlib import Path
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import LorakitError

_check = Checker(LorakitError)


def read_attachment(path: Path) -> tuple[str, tuple[int, int]]:
    """The data URL and the size. Whatever the engine would refuse is refused now."""
    from lorakit.models.vision.decoding import check_file

    file = check_file("The image", path)
    return f"data:{file.mime_type};base64,{base64.b64encode(file.data).decode()}", file.size


def content_of(text: str, images: tuple[str, ...]) -> str | list[dict[str, Any]]:
    if not images:
        return text
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return [*parts, {"type": "text", "text": text}]


def split_content(name: str, content: object) -> tuple[str, tuple[str, ...]]:
    """Undoes `content_of`. Only data URLs pass, or opening a chat could send any local file to a model."""
    images = []
    image_parts = content[:-1] if isinstance(content, list) else []
    for part in image_parts:
        match part:
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
                images.append(url)
            case _:
                raise _check.refuse(name, "image_url parts with data URLs, and then one text part", part)
    match content:
        case [*_, {"type": "text", "text": text}]:
            return _check.text(name, text), tuple(images)
    return _check.text(name, content), ()
