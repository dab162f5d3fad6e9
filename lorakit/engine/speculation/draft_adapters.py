"""The draft model's adapters, each under the name of the main adapter that it guesses for."""

from collections.abc import Mapping

from lorakit.base.errors import AdapterError
from lorakit.lora.reader import AdapterVersion, VersionReader
from lorakit.lora.source import open_source


class DraftAdapters:
    """Reading is apart from pairing, so that a load that fails halfway changes nothing."""

    def __init__(
        self,
        reader: VersionReader | None,
        versions: dict[str, AdapterVersion],
        sources: Mapping[str, object],
    ) -> None:
        self._reader = reader  # None without a draft model
        self._versions = versions  # shared with the drafter
        for name, source in sources.items():
            self.pair(name, self.read(name, source))

    def read(self, name: str, source: object) -> AdapterVersion:
        if self._reader is None:
            raise AdapterError(
                f"A draft adapter for {name!r} needs a draft model: set speculative to one.",
            )
        version = self._reader.read(name, open_source(source), from_directory=False, request_id=None)
        if "generate" not in version.capabilities.tasks:
            raise AdapterError(f"The draft adapter for {name!r} is {version.capabilities.noun}, so it cannot draft.")
        return version

    def pair(self, name: str, version: AdapterVersion | None) -> None:
        """With None, the draft model guesses for that adapter without one of its own."""
        if version:
            self._versions[name] = version
        else:
            self._versions.pop(name, None)
