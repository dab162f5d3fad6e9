"""From what a user gave to an adapter's config and tensors, in PEFT's form whatever they came in."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lorakit.base.checks import as_path
from lorakit.base.errors import AdapterError, Detail
from lorakit.base.files import read_json
from lorakit.base.hub import Repository, is_path
from lorakit.lora import files
from lorakit.lora.checkpoints import choose_checkpoint, holds_adapter
from lorakit.lora.config import CONFIG_FILE, AdapterConfig, parse_config
from lorakit.lora.files import Shapes, Tensors
from lorakit.lora.folder_state import FolderState, text_files_in
from lorakit.lora.links import check_links
from lorakit.lora.live.adapter import LiveAdapter, is_live
from lorakit.lora.quantization import name_of_live
from lorakit.lora.trainers import mlx, tinker, tinker_experts, unsloth
from lorakit.text.loading import TEXT_FILES

WEIGHTS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"


@dataclass(frozen=True)
class AdapterSource:
    """Either files, with their `repository` and paths, or a `live` model."""

    label: Detail | str  # as messages name it
    fields: dict[str, Any]  # of the config
    repository: Repository | None = None
    config_path: Path | None = None
    weights_path: Path | None = None
    state: FolderState | None = None  # of a local folder, when its config was read
    from_mlx: bool = False
    rewrites: tuple[Callable[[Tensors], Tensors], ...] = ()  # from another trainer's tensors to PEFT's
    choice: str | None = None  # which checkpoint of a training folder it is, and why
    live: LiveAdapter | None = None

    def config(self, allow_unknown_fields: bool = False) -> AdapterConfig:
        with errors_about(self.config_path or self.label):
            config = parse_config(self.fields, allow_unknown_fields)
        if self.live:
            # Its layers are those of the installed PEFT, whichever wrote its config.
            config = replace(config, base_quantization=name_of_live(self.live.model), peft_version=None)
        return replace(config, targeting=None) if self.live or self.from_mlx else config

    def tensors(self, tied_head: str | None = None) -> Tensors:
        """`tied_head` is the name of the base's head, if that is also its embedding."""
        if self.live:
            return self.live.copy_tensors()
        assert self.weights_path is not None
        tensors = files.read_tensors(self.weights_path)
        with errors_about(self.weights_path):
            if self.from_mlx:
                return mlx.peft_tensors(tensors, tied_head)
            for rewrite in self.rewrites:
                tensors = rewrite(tensors)
        return tensors

    def shapes(self) -> Shapes:
        if self.weights_path is None or self.from_mlx or self.rewrites:
            return files.shapes_of(self.tensors())
        return files.read_shapes(self.weights_path)

    def text_repository(self) -> AbstractContextManager[Repository | None]:
        """Where its own tokenizer, template and end tokens are, if it has any."""
        return self.live.saved_tokenizer() if self.live else nullcontext(self.repository)

    def has_changed(self) -> bool:
        """Since it was opened. If so, what was read from it may be a mix of two saves."""
        return self.state is not None and self.state.now() != self.state

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise AdapterError(self.label, " changed while it was read. Try again when it has been saved.")


@contextmanager
def errors_about(culprit: object) -> Iterator[None]:
    """Puts a file's name before an error about its content."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(culprit, ": ", error) from None


def open_source(
    source: object,
    revision: str | None = None,
    subfolder: str | None = None,
    *,
    tokenizer: object = None,
    allow_pickle: bool = True,
    within: Sequence[Path] | None = None,
) -> AdapterSource:
    """`source` is a path, "owner/name[/subfolder][@revision]", a PeftModel or a Trainer. Reads no tensors yet.

    With `within`, no link may lead out of those folders.
    """
    if is_live(source):
        live = LiveAdapter.of(source, tokenizer)
        return AdapterSource("The live PeftModel", live.config_fields(), live=live)
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise AdapterError(f"Expected a folder, a hub id, a PeftModel or a Trainer, not a value of type {kind}.")
    if tokenizer is not None:
        raise AdapterError(
            "tokenizer= is for a live model. A saved adapter takes the tokenizer that is saved in its folder."
        )
    if os.fspath(source) and is_path(source):
        return _open_folder(as_path(source) / (subfolder or ""), revision, allow_pickle, within)
    return _open_files(Repository(source, AdapterError, revision, subfolder))


def is_run_without_checkpoint(source: object) -> bool:
    """Whether it is a folder in which a trainer may yet save an adapter. A model's folder is not."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return False
    folder = as_path(source)
    if not os.path.isdir(folder):  # noqa: PTH112  (Path's own raises for a name that is too long)
        return False
    return not holds_adapter(folder) and not any(folder.glob("model*.safetensors"))


def text_files(repository: Repository | None) -> dict[str, Path]:
    """Those that hold an adapter's own tokenizer, chat templates or end tokens, by name."""
    if repository is None:
        return {}
    names = text_files_in(repository.folder) if repository.folder else TEXT_FILES
    paths = {name: repository.file(name) for name in names}
    return {name: path for name, path in paths.items() if path}


def _open_folder(path: Path, revision: str | None, allow_pickle: bool, within: Sequence[Path] | None) -> AdapterSource:
    is_file = os.path.isfile(path)  # noqa: PTH113
    named_weights = path if is_file and path.name != CONFIG_FILE else None
    folder, choice = (path.parent, None) if is_file else choose_checkpoint(path)
    repository = Repository(folder, AdapterError, revision)
    if within is not None:
        check_links(folder, within)

    # The config comes first, since it tells which file has the weights. Its stamp must be from before that.
    config_stamp = files.stamp(folder / CONFIG_FILE)
    source = _open_files(repository, named_weights)
    weights_path = source.weights_path
    assert weights_path is not None
    if files.is_pickle(weights_path) and not allow_pickle:
        cure = "Run `lorakit adapters convert` on it."
        raise AdapterError(weights_path, f" is a pickle, which is read only when named. {cure}")
    state = replace(FolderState.of(weights_path.absolute()), config=config_stamp)
    return replace(source, state=state, choice=choice)


def _open_files(repository: Repository, named_weights: Path | None = None) -> AdapterSource:
    config_path = repository.file(CONFIG_FILE)
    if config_path is None:
        raise AdapterError(repository.label, f" has no {CONFIG_FILE}. Give the folder that save_pretrained wrote.")
    fields = read_json(config_path)
    from_mlx = mlx.is_mlx(fields)
    if from_mlx:
        with errors_about(config_path):
            fields = mlx.peft_fields(fields)
    weights_path = named_weights or _find_weights(repository, from_mlx)
    source = AdapterSource(repository.label, fields, repository, config_path, weights_path, from_mlx=from_mlx)
    if unsloth.may_be_reordered(fields):
        return _rewritten(source, partial(unsloth.peft_tensors, fields=fields), unsloth.peft_fields(fields))
    if from_mlx or files.is_pickle(weights_path) or not tinker.may_be_tinkers(fields):
        return source
    return _as_from_tinker(source)


def _as_from_tinker(source: AdapterSource) -> AdapterSource:
    try:
        keys = source.shapes()
    except AdapterError:
        return source  # the damage is reported when its tensors are read
    if layers := tinker.split_layers(keys):
        with errors_about(source.config_path):
            fields = tinker.joined_fields(source.fields, layers)
        source = _rewritten(source, partial(tinker.joined_tensors, layers=layers), fields)
    if tinker_experts.has_stacks(keys):
        source = _rewritten(source, tinker_experts.peft_tensors, source.fields)
    return source


def _rewritten(source: AdapterSource, rewrite: Callable[[Tensors], Tensors], fields: dict[str, Any]) -> AdapterSource:
    return replace(source, fields=fields, rewrites=(*source.rewrites, rewrite))


def _find_weights(repository: Repository, from_mlx: bool) -> Path:
    name = mlx.WEIGHTS_FILE if from_mlx else WEIGHTS_FILE
    path = repository.file(name)
    if path is None and repository.folder:
        path = repository.file(PICKLE_FILE)
    if path:
        return path
    cure = "If it is still being saved, try again when that has ended."
    if not repository.folder:
        cure = f"Pickles are not read from the hub: download {PICKLE_FILE} with its config, and give that folder."
    raise AdapterError(repository.label, f" has no {name}. {cure}")
