"""What an open engine is made of, and the changes that touch several of its parts."""

from dataclasses import dataclass

from lorakit.engine.driver import Driver
from lorakit.engine.intake import Intake
from lorakit.engine.speculation.partners import Partners
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.watcher import Watcher
from lorakit.models.loading import Model


@dataclass(frozen=True)
class Parts:
    """It has no reference to its `Engine`, so dropping that closes it."""

    model: Model
    registry: AdapterRegistry
    intake: Intake
    driver: Driver
    watcher: Watcher
    partners: Partners

    def load_adapter(
        self, name: str, source: object, revision: str | None, subfolder: str | None, draft: object
    ) -> None:
        partner = None if draft is None else self.partners.read(name, draft)
        self.registry.load(name, source, revision, subfolder)
        self.partners.pair(name, partner)
        self.driver.flush()

    def reload_adapter(self, name: str) -> None:
        self.registry.reload(name)
        self.driver.flush()

    def unload_adapter(self, name: str) -> None:
        entry = self.registry.entries.get(name) if isinstance(name, str) else None
        self.registry.unload(name)
        if entry and not entry.from_directory:  # the directory's are read again when next asked for
            self.partners.pair(name, None)
        self.driver.flush()

    def close(self) -> None:
        self.watcher.stop()
        self.driver.close()
        self.registry.clear()
