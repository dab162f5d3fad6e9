"""The service of one replica's engine, whose adapters follow the gateway's log of changes."""

import asyncio
from contextlib import suppress

from lorakit.base.errors import AdapterError, UnknownAdapterError
from lorakit.engine.core import EngineCore
from lorakit.replicas.changes import Behind, Change, ChangeLog, ChangeSet
from lorakit.server.options import ServerOptions
from lorakit.server.service.catalog import already_loaded
from lorakit.server.service.engine_service import EngineService
from lorakit.server.service.protocol import ModelChoice


class Follower(EngineService):
    """Reads a recorded adapter when it is first needed, so a new replica's start does not grow with the log."""

    def __init__(self, core: EngineCore, options: ServerOptions, watches: bool = False) -> None:
        super().__init__(core, options)
        self.change_log = ChangeLog()
        self._watches = watches  # then adapters are meant to follow their files
        self._unapplied: set[str] = set()
        self._led: Change | None = None  # the last change that this replica was the first to make
        self._applying = asyncio.Lock()

    async def follow(self, changes: ChangeSet) -> Behind | None:
        merged = self.change_log.merge(changes)
        if isinstance(merged, Behind):
            return merged
        new = [change for change in merged if change != self._led]
        self._unapplied.update(change.name for change in new)
        for change in new:
            if change.digest is None:
                await self.apply(change.name)
        return None

    async def history(self) -> ChangeSet:
        """For a new gateway. It includes a change that was made here for a gateway that died before recording it."""
        async with self._applying:
            if self._led:
                self.change_log.merge(ChangeSet(self._led.revision - 1, (self._led,)))
        return self.change_log.since(0)

    async def starting_adapters(self) -> ChangeSet:
        """The adapters of the start, as the log's first changes, so that later replicas must match them."""
        changes = [
            Change(revision, name, self._catalog.digest_of(name), is_from_start=True)
            for revision, name in enumerate(self._catalog.loaded(), 1)
        ]
        return ChangeSet(0, tuple(changes))

    async def lead_load(self, name: str, source: str | None, may_replace: bool) -> Change:
        """Be the first to make a change, with one engine's checks. Only the gateway can record it."""
        async with self._applying:
            before = self.change_log.latest.get(name, Change(0, name))
            if before.digest and not may_replace:
                raise already_loaded(name)
            source = source or before.source
            await self.load(name, source, may_replace)
            return self._lead(name, self._catalog.digest_of(name), source)

    async def lead_unload(self, name: str) -> Change:
        async with self._applying:
            try:
                await self.unload(name)
            except UnknownAdapterError:
                if name not in self._unread():
                    raise
            return self._lead(name)

    async def apply(self, name: str) -> None:
        """Raises rather than leave a request with another version than the recorded one."""
        while name in self._unapplied:
            async with self._applying:
                if name in self._unapplied:
                    change = self.change_log.latest[name]
                    await self._make(change)
                    if self.change_log.latest[name] is change:
                        self._unapplied.discard(name)

    async def adapters(self) -> list[str]:
        return sorted({*await super().adapters(), *self._unread()})

    async def _adapter_for(self, model: ModelChoice) -> ModelChoice:
        # A path or the default may stand for a name, and loading a name can change what a path stands for.
        adapter = model
        while True:
            for name in _names_in(adapter):
                await self.apply(name)
            adapter = await super()._adapter_for(model)
            if self._unapplied.isdisjoint(_names_in(adapter)):
                return adapter

    async def _make(self, change: Change) -> None:
        name = change.name
        if change.digest is None:
            with suppress(UnknownAdapterError):
                await self.unload(name)
            return
        if not change.source:  # a path or a hub id, which this replica may not have been asked for yet
            await self._catalog.name_for(name)
        if not change.is_from_start:
            await self.load(name, change.source, replace=True)
        if self._catalog.digest_of(name) != change.digest and not self._watches:
            raise AdapterError(
                f"The files of {name!r} have changed since it was loaded, so this replica cannot serve that version. "
                "Load it again with load_inplace."
            )

    def _lead(self, name: str, digest: bytes | None = None, source: str | None = None) -> Change:
        self._led = Change(self.change_log.revision + 1, name, digest, source)
        self._unapplied.discard(name)
        return self._led

    def _unread(self) -> set[str]:
        return {name for name in self._unapplied if self.change_log.latest[name].digest}


def _names_in(model: ModelChoice) -> list[str]:
    return [model] if isinstance(model, str) else list(model or ())
