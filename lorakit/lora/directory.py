"""A folder whose subfolders are adapters, served by name."""

from pathlib import Path

from lorakit.base.checks import as_path
from lorakit.base.errors import AdapterError, OptionError, UnknownAdapterError
from lorakit.base.hub import label_of
from lorakit.base.options import Source
from lorakit.lora.base import Base, is_another_model
from lorakit.lora.fit import fit_to_base
from lorakit.lora.source import AdapterSource, holds_adapter, open_source


class AdapterDirectory:
    """Reads nothing until asked, so start-up does not depend on how many adapters there are."""

    def __init__(self, folder: Source, allow_unknown_fields: bool = False) -> None:
        self.folder = as_path(folder).absolute()
        if not self.folder.is_dir():
            raise OptionError(f"adapter_dir is {folder}, which is not a folder.")
        self._allow_unknown_fields = allow_unknown_fields
        self._verdicts: dict[str, tuple[object, bool]] = {}

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.folder.glob("[!.]*") if holds_adapter(entry))

    def offered(self, base: Base) -> list[str]:
        return [name for name in self.names() if self._fits(name, base)]

    def open(self, name: str, base: Base) -> AdapterSource | None:
        # Names come from the network, and must not lead out of the folder or to a pickle.
        if not name or name.startswith(".") or Path(name).name != name or not holds_adapter(self.folder / name):
            return None
        source = open_source(self.folder / name, allow_pickle=False)
        claimed = source.fields.get("base_model_name_or_path")
        if isinstance(claimed, str) and is_another_model(base.hub_id, claimed):
            raise UnknownAdapterError(
                f"The adapter {name!r} is not offered: it was trained on ", label_of(claimed), ", not on ", label_of(base.name),
                ". Load it by its path to use it all the same."
            )
        return source

    def _fits(self, name: str, base: Base) -> bool:
        stamp = None
        try:
            if (source := self.open(name, base)) is None:
                return False
            stamp = source.stamp()
            if self._verdicts.get(name, (None,))[0] != stamp:
                fit_to_base(source.shapes(), source.config(self._allow_unknown_fields), base)
                self._verdicts[name] = stamp, True
        except AdapterError:  # whoever asks for it by name is told why
            self._verdicts[name] = stamp, False
        return self._verdicts[name][1]
