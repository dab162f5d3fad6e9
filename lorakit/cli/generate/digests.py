"""What an answer was made from, as short digests. By these a later run knows which answers it need not make again."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

from lorakit.base.checks import as_path
from lorakit.base.errors import LorakitError
from lorakit.base.hub import hub_id_of
from lorakit.base.options import EngineOptions
from lorakit.base.settings import ChatInputs, Sampling
from lorakit.cli.generate.rows import Row
from lorakit.engine.core import EngineCore
from lorakit.text.loading import TEXT_FILES

Digests: TypeAlias = dict[str, str]

_HEX_DIGITS = 16
_MODEL_FILES = (
    "*.safetensors",
    "config.json",
    "*processor_config.json",
    "additional_chat_templates/*",
    *TEXT_FILES,
)
_IMAGE_KEYS = ("image", "path", "url")  # of a part of a message
_DEFAULT_SAMPLING = asdict(Sampling())


class Digester:
    """Goes by content and not by names, since training saves new weights under the old name."""

    def __init__(self, core: EngineCore, options: EngineOptions) -> None:
        self._registry = core.registry
        self._variables = options.chat_template_kwargs
        stats = core.stats()
        # Other options, such as threads and memory, change only the speed. A run may go on with others.
        self._engine = [stats["dtype"], stats["max_model_len"], options.quantize, options.max_image_tiles]
        self._model = _digest(_model_content(Path(core.model.config.name_or_path)))

    def of_request(self, value: object, row: Row) -> Digests:
        """`value` is the row as the file has it. Raises a LorakitError if the row's settings are wrong."""
        columns = sorted(value.items()) if isinstance(value, dict) else value
        images = [_image_digest(image) for image in _images_in(row)]
        return {
            "input": _digest([columns, images]),
            "model": self._model,
            "settings": _digest([self._engine, row.is_chat, _chosen_settings(row, self._variables)]),
        }

    def of_adapter(self, adapter: object) -> str:
        """Reads the adapter if need be."""
        if isinstance(adapter, str):
            adapter = {adapter: 1}
        blend = adapter if isinstance(adapter, dict) else {}
        names = sorted(name for name in blend if not self._registry.means_base(name))
        versions = [[name, blend[name], self._registry.resolve(name).digest] for name in names]
        return _digest(versions)


def _chosen_settings(row: Row, engine_variables: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Without those at their defaults, so that naming a default changes nothing, and nor does a new setting."""
    sampling = Sampling.pick(row.settings)
    chosen = {name: value for name, value in asdict(sampling).items() if value != _DEFAULT_SAMPLING[name]}
    for name, value in row.settings.items():
        if name not in _DEFAULT_SAMPLING and name not in ("adapter", "images", "chat_template_kwargs"):
            chosen[name] = value
    variables = {**engine_variables, **ChatInputs.pick(row.settings).chat_template_kwargs}
    if variables and row.is_chat:
        chosen["chat_template_kwargs"] = sorted(variables.items())
    return sorted(chosen.items())


def _model_content(folder: Path) -> object:
    if hub_id_of(folder):  # a folder of the hub's cache is named after its commit
        return folder.as_posix().partition("/snapshots/")[2]
    paths = sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})
    with ThreadPoolExecutor() as threads:
        digests = threads.map(_file_digest, paths)
        return {path.name: digest for path, digest in zip(paths, digests, strict=True)}


def _images_in(row: Row) -> Iterator[object]:
    yield from row.settings.get("images", ())
    for part in _parts_in(row.prompt):
        match part:
            case {"type": "image"}:
                yield from (part[key] for key in _IMAGE_KEYS if key in part)
            case {"type": "image_url", "image_url": {"url": url} | url}:
                yield url


def _parts_in(prompt: object) -> Iterator[Any]:
    if isinstance(prompt, list):
        for message in prompt:
            if isinstance(message, dict) and isinstance(message.get("content"), list):
                yield from message["content"]


def _image_digest(image: object) -> object:
    """A path stands for what its file holds. If that cannot be read, the engine will say so."""
    if isinstance(image, str) and not image.startswith("data:"):
        with suppress(OSError, ValueError):
            if as_path(image).is_file():
                return _file_digest(as_path(image))
    return image


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    try:
        text = json.dumps(value, default=_bytes_digest)
    except RecursionError:
        raise LorakitError("The line is nested too deeply.") from None
    return hashlib.sha256(text.encode()).hexdigest()[:_HEX_DIGITS]


def _bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
