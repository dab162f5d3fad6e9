"""A folder whose subfolders are adapters, served by name."""

import os
from pathlib import Path

from lorakit.config import Source
from lorakit.errors import AdapterError, OptionError, UnknownAdapterError
from lorakit.lora.base import Base
from lorakit.lora.config import CONFIG_FILE, read_config
from lorakit.lora.source import find_files
from lorakit.lora.weights import check_shapes


class AdapterDirectory:
    """Reads nothing until asked, so start-up does not depend on how many adapters there are."""

    def __init__(self, folder: Source) -> None:
        self._folder = Path(folder).expanduser().absolute()
        if not self._folder.is_dir():
            raise OptionError(f"adapter_dir is {folder}, which is not a folder.")

    def names(self) -> list[str]:
        return [config.parent.name for config in self._folder.glob(f"[!.]*/{CONFIG_FILE}")]

    def offered(self, base: Base) -> list[str]:
        return [name for name in self.names() if self._fits(name, base)]

    def find(self, name: str, base: Base) -> Path | None:
        # Names come from the network, and must not lead out of the folder.
        if not name or name.startswith(".") or Path(name).name != name:
            return None
        folder = self._folder / name
        if not os.path.isfile(folder / CONFIG_FILE):  # noqa: PTH113 (pathlib raises on a name that is too long)
            return None
        claimed = read_config(folder / CONFIG_FILE).base_name
        if base.is_other_than(claimed):
            raise UnknownAdapterError(
                f"The adapter {name!r} is not offered: it was trained on {claimed}, not on {base.name}. "
                "Load it by its path to use it all the same."
            )
        return folder

    def _fits(self, name: str, base: Base) -> bool:
        try:
            files = find_files(self.find(name, base))
            check_shapes(files.weights, read_config(files.config), base)
        except AdapterError:  # whoever asks for it by name is told why
            return False
        return True
