"""A folder whose subfolders are adapters, served by name."""

import os
from functools import partial
from pathlib import Path

from lorakit.base.checks import as_path
from lorakit.base.errors import AdapterError, OptionError, UnknownAdapterError
from lorakit.base.events import TaskName
from lorakit.base.hub import label_of
from lorakit.base.options import Source
from lorakit.lora.base import Base
from lorakit.lora.checkpoints import holds_adapter
from lorakit.lora.fit import fit_to_base
from lorakit.lora.folder_state import FolderState
from lorakit.lora.links import real_path
from lorakit.lora.source import AdapterSource, errors_about, open_source
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.lora.tasks.pooling import narrow_tasks
from lorakit.lora.wrong_base import is_another_model


class AdapterDirectory:
    """Reads nothing until asked, so start-up does not depend on how many adapters there are."""

    def __init__(self, folder: Source, allow_unknown_fields: bool = False) -> None:
        self.folder = as_path(folder).absolute()
        if not self.folder.is_dir():
            raise OptionError("adapter_dir is ", label_of(folder), ", which is not a folder.")
        self._allow_unknown_fields = allow_unknown_fields
        # Each adapter's files when it was last checked, and why it was refused if it was.
        self._checked: dict[str, tuple[FolderState | None, str | None]] = {}
        self.tasks: dict[str, TaskName] = {}  # of those that have been found to fit

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.folder.glob("[!.]*") if holds_adapter(entry))

    def holds(self, name: str) -> bool:
        # Names come from the network, and must not lead out of the folder.
        is_plain = bool(name) and not name.startswith(".") and Path(name).name == name
        return is_plain and holds_adapter(self.folder / name)

    def has_subfolder(self, name: str) -> bool:
        """Unlike `holds`, this stays true while an adapter's files are being replaced."""
        return os.path.isdir(f"{self.folder}/{name}")  # noqa: PTH112  (every request asks, and Path is slower)

    def refusals(self, base: Base) -> dict[str, str | None]:
        """For each adapter, why it cannot run on this base, or None if its config and shapes fit."""
        refusals = {name: self._refusal(name, base) for name in self.names()}
        for deleted in self._checked.keys() - refusals.keys():
            self._checked.pop(deleted, None)
            self.tasks.pop(deleted, None)
        return refusals

    def opener(self, name: str, base: Base) -> partial[AdapterSource]:
        return partial(self._open_for, name, base)

    def open(self, name: str, allow_pickle: bool = False) -> AdapterSource:
        within = [real_path(self.folder)]
        return open_source(self.folder / name, allow_pickle=allow_pickle, within=within)

    def _open_for(self, name: str, base: Base, allow_pickle: bool = False) -> AdapterSource:
        source = self.open(name, allow_pickle)
        trained_on = source.fields.get("base_model_name_or_path")
        if isinstance(trained_on, str) and is_another_model(base.identity.hub_id, trained_on):
            raise UnknownAdapterError(
                f"The adapter {name!r} is not offered: it was trained on ",
                label_of(trained_on),
                ", not on ",
                label_of(base.name),
                ". Load it by its path to use it all the same.",
            )
        return source

    def _refusal(self, name: str, base: Base) -> str | None:
        try:
            source = self._open_for(name, base)
        except AdapterError as error:
            return str(error)
        state, refusal = self._checked.get(name, (None, None))
        if state != source.state:
            refusal = self._check_fit(name, source, base)
            self._checked[name] = source.state, refusal
        return refusal

    def _check_fit(self, name: str, source: AdapterSource, base: Base) -> str | None:
        try:
            config = source.config(self._allow_unknown_fields)
            shapes = source.shapes()
            with errors_about(source.weights_path):
                fit = fit_to_base(shapes, config, base)
        except AdapterError as error:
            return str(error)
        self.tasks[name] = Capabilities(narrow_tasks(fit.tasks, source.repository)).main_task
        return None
