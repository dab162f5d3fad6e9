"""From what a user gave to an adapter's config and tensors, in PEFT's form whatever they came in."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakit.base.checks import as_path
from lorakit.base.errors import AdapterError, Detail, first_line
from lorakit.base.files import read_json
from lorakit.base.hub import Repository, is_path
from lorakit.lora import files, mlx
from lorakit.lora.config import AdapterConfig, parse_config
from lorakit.lora.files import Shapes, Tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class AdapterSource:
    label: Detail | str  # as messages name it
    fields: dict[str, Any]  # of the config
    repository: Repository | None = None  # where its tokenizer and template would be
    config_path: Path | None = None
    weights_path: Path | None = None
    live_model: Any = None
    from_mlx: bool = False
    choice: str | None = None  # which checkpoint of a training folder it is, and why

    def config(self, allow_unknown_fields: bool = False) -> AdapterConfig:
        with blaming(self.config_path or self.label):
            return parse_config(self.fields, allow_unknown_fields)

    def tensors(self) -> Tensors:
        if self.weights_path is None:
            return _copy_tensors(self.live_model)
        tensors = files.read_tensors(self.weights_path)
        return mlx.peft_tensors(tensors) if self.from_mlx else tensors

    def shapes(self) -> Shapes:
        if self.weights_path is None or self.from_mlx:
            return files.shapes_of(self.tensors())
        return files.read_shapes(self.weights_path)

    def stamp(self) -> tuple[object, ...]:
        """Changes when its files do, or when another checkpoint takes its place."""
        return tuple((path, files.stamp(path)) for path in (self.config_path, self.weights_path) if path)


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Puts the file's name before an error about its content."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(culprit, ": ", error) from None


def open_source(
    source: object, revision: str | None = None, subfolder: str | None = None, allow_pickle: bool = True
) -> AdapterSource:
    """`source` is a path, "owner/name[/subfolder][@revision]", or a live PeftModel. Reads no tensors yet."""
    if hasattr(source, "peft_config"):
        return _open_live(source)
    named_file = None
    if isinstance(source, str | os.PathLike) and os.fspath(source) and is_path(source):
        path = as_path(source) / (subfolder or "")
        source, subfolder = (path.parent if os.path.isfile(path) else path), None  # noqa: PTH113
        named_file = path if source != path and path.name != CONFIG_FILE else None
    repository, choice = Repository(source, AdapterError, revision, subfolder), None
    if repository.folder and not named_file and not repository.file(CONFIG_FILE):
        folder, choice = _choose_checkpoint(repository.folder)
        repository = Repository(folder, AdapterError)
    config_path = repository.file(CONFIG_FILE)
    if config_path is None:
        raise AdapterError(repository.label, f" has no {CONFIG_FILE}. Give the folder that save_pretrained wrote.")
    fields = read_json(config_path)
    from_mlx = mlx.is_mlx(fields)
    with blaming(config_path):
        fields = mlx.peft_fields(fields) if from_mlx else fields
    weights_path = named_file or _find_weights(repository, from_mlx)
    if weights_path.suffix != ".safetensors" and not allow_pickle:
        raise AdapterError(
            weights_path, " is a pickle, which is read only when named. Run `lorakit adapters convert` on it."
        )
    return AdapterSource(repository.label, fields, repository, config_path, weights_path, None, from_mlx, choice)


def holds_adapter(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG_FILE) or bool(_checkpoints(folder))  # noqa: PTH113


def _find_weights(repository: Repository, from_mlx: bool) -> Path:
    name = mlx.WEIGHTS_FILE if from_mlx else WEIGHTS_FILE
    if path := repository.file(name) or (repository.file(PICKLE_FILE) if repository.folder else None):
        return path
    cure = "If it is still being saved, try again when that has ended."
    if not repository.folder:
        cure = f"Pickles are not read from the hub: download {PICKLE_FILE} with its config, and give that folder."
    raise AdapterError(repository.label, f" has no {name}. {cure}")


def _checkpoints(folder: Path) -> list[Path]:
    """Oldest first. PEFT writes the config last, so a folder without one is still being saved."""
    try:
        numbered = [
            (int(match[1]), entry) for entry in folder.iterdir() if (match := _CHECKPOINT.fullmatch(entry.name))
        ]
        return [entry for _, entry in sorted(numbered) if (entry / CONFIG_FILE).is_file()]
    except (OSError, ValueError):
        return []


def _choose_checkpoint(folder: Path) -> tuple[Path, str | None]:
    checkpoints = _checkpoints(folder)
    if not checkpoints:
        return folder, None
    # The newest state knows best. The very newest checkpoint may not have its own yet.
    for holder in (folder, *reversed(checkpoints)):
        with suppress(AdapterError):
            stated = read_json(holder / "trainer_state.json").get("best_model_checkpoint")
            best = re.split(r"[/\\]", str(stated))[-1]  # the path is from the machine that trained it
            if folder / best in checkpoints:
                return folder / best, f"{folder} is a training folder: using {best}, its best_model_checkpoint."
            break
    return checkpoints[-1], f"{folder} is a training folder: using {checkpoints[-1].name}, its latest."


def _open_live(model: Any) -> AdapterSource:
    fields = json.loads(json.dumps(model.peft_config[_active_adapter(model)].to_dict(), default=_as_json))
    return AdapterSource("The live PeftModel", fields, live_model=model)


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _active_adapter(model: Any) -> str:
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise AdapterError(f"The live model has {len(names)} active adapters. Choose one with set_adapter(name).")
    return str(names[0])


def _copy_tensors(model: Any) -> Tensors:
    from peft import get_peft_model_state_dict

    try:
        # With the tables, which may have been resized. Rows that equal the base's are dropped later.
        tensors = get_peft_model_state_dict(model, adapter_name=_active_adapter(model), save_embedding_layers=True)
        return {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    except (RuntimeError, NotImplementedError, KeyError) as error:
        raise AdapterError(f"The live model's weights cannot be copied: {first_line(error)}.") from error
