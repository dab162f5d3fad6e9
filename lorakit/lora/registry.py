"""Which version of an adapter each name means now."""

import os
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorakit.base.checks import Checker, as_path
from lorakit.base.errors import AdapterError, LorakitError, UnknownAdapterError, log, suggestion, warn
from lorakit.base.events import AdapterEvent, short
from lorakit.base.hooks import Hooks
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.memory import Weights
from lorakit.lora.reader import AdapterVersion, VersionReader
from lorakit.lora.source import AdapterSource, open_source

_MOST_NAMES_SHOWN = 20

_check = Checker(AdapterError)


@dataclass(frozen=True)
class Entry:
    version: AdapterVersion
    from_directory: bool
    reopen: partial[AdapterSource] | None  # `open_source`, for files on this machine
    stamp: object


class AdapterRegistry:
    """Safe to call from any thread. Files are read on the caller's, never on the one that steps."""

    def __init__(self, reader: VersionReader, directory: AdapterDirectory | None, hooks: Hooks) -> None:
        self.memory = reader.memory
        self.entries: dict[str, Entry] = {}
        self._reader = reader
        self._directory = directory
        self._hooks = hooks
        self._locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._making_a_lock = threading.Lock()

    def names(self) -> list[str]:
        return sorted({*self.entries, *(self._directory.offered(self._reader.base) if self._directory else ())})

    @property
    def served_folder(self) -> Path | None:
        return self._directory.folder if self._directory else None

    def loaded_folders(self) -> list[Path]:
        """Where the adapters that were loaded by name have their weights now."""
        folders = []
        for entry in list(self.entries.values()):
            with suppress(LorakitError):  # its files have gone
                if entry.reopen and not entry.from_directory and (weights := entry.reopen().weights_path):
                    folders.append(weights.parent)
        return folders

    def resident(self) -> list[Weights]:
        """Every version in memory, those that only running requests hold included."""
        everything = (reference() for reference in self._reader.known.valuerefs())
        return [weights for weights in everything if weights and weights.packed]

    def load(
        self,
        name: str,
        source: object,
        revision: str | None = None,
        subfolder: str | None = None,
        tokenizer: object = None,
    ) -> None:
        if not _check.text("An adapter's name", name).strip():
            raise AdapterError("An adapter's name cannot be empty.")
        if name == self._reader.base.name:
            raise AdapterError(f"{name!r} is the name of the base model. Give the adapter another.")
        if not isinstance(revision, str | None):
            raise _check.refuse("revision", "a string", revision)
        if not isinstance(subfolder, str | os.PathLike | None):
            raise _check.refuse("subfolder", "a path", subfolder)
        opened = open_source(source, revision, subfolder)
        if opened.choice:
            warn(opened.choice)
        reopen = None
        if isinstance(source, str | os.PathLike) and opened.repository and opened.repository.folder:
            # Later a relative path may mean another folder, or none, and so pass for a hub id.
            reopen = partial(open_source, as_path(source).absolute(), subfolder=subfolder)
        with self._lock_of(name):
            self._install(name, opened, False, reopen)

    def unload(self, name: str) -> None:
        with self._lock_of(_check.text("An adapter's name", name)):
            entry = self.entries.pop(name, None)
        if entry:
            self._hooks.emit(AdapterEvent, adapter=name, action="unload", version=short(entry.version.weights.digest))
        else:
            self.require_known(name)

    def require_known(self, name: str) -> None:
        if name not in self.entries and not (self._directory and name in self._directory.names()):
            raise self._unknown(name)

    def resolve(self, name: str, request_id: str | None = None) -> AdapterVersion:
        if version := self._at_hand(name):
            return version
        with self._lock_of(name):  # requests that arrive together read the file once
            if version := self._at_hand(name):
                return version
            source = self._directory.open(name, self._reader.base) if self._directory else None
            if source is None or self._directory is None:
                self.entries.pop(name, None)
                raise self._unknown(name)
            if source.choice:
                log.warning("%s", source.choice)
            reopen = partial(open_source, self._directory.folder / name, allow_pickle=False)
            return self._install(name, source, True, reopen, request_id)

    def reload(self, name: str) -> None:
        """Read an adapter from where it came. Nobody has named the file this time, so it may not be a pickle."""
        if (entry := self.entries.get(name)) is None:
            self.resolve(name)
        elif entry.reopen is None:
            raise AdapterError(f"{name!r} did not come from a folder, so loading it again needs its source.")
        else:
            self.refresh(name, entry, entry.reopen(allow_pickle=False))

    def refresh(self, name: str, entry: Entry, source: AdapterSource) -> None:
        """Replace `entry` from its changed files, unless the name has come to mean something else."""
        with self._lock_of(name):
            if self.entries.get(name) is entry:
                self._install(name, source, entry.from_directory, entry.reopen)

    def clear(self) -> None:
        self.entries.clear()

    def _at_hand(self, name: str) -> AdapterVersion | None:
        """An evicted adapter of the directory is read afresh, unless requests are waiting for it as it was."""
        if (entry := self.entries.get(name)) is None:
            return None
        weights = entry.version.weights
        is_current = weights.packed or not entry.from_directory or (weights.leases and not weights.error)
        return entry.version if is_current else None

    def _lock_of(self, name: str) -> threading.RLock:
        with self._making_a_lock:
            return self._locks.setdefault(name, threading.RLock())

    def _install(
        self,
        name: str,
        source: AdapterSource,
        from_directory: bool,
        reopen: partial[AdapterSource] | None,
        request_id: str | None = None,
    ) -> AdapterVersion:
        started, stamp = time.perf_counter(), source.stamp()
        action = "replace" if self._at_hand(name) else "load"
        version = self._reader.read(name, source, from_directory, request_id)
        self.entries[name] = Entry(version, from_directory, reopen, stamp)
        about = {"adapter": name, "request_id": request_id, "version": short(version.weights.digest)}
        self._hooks.emit(AdapterEvent, action=action, seconds=time.perf_counter() - started, **about)
        return version

    def _unknown(self, name: str) -> UnknownAdapterError:
        candidates = {*self.entries, *(self._directory.names() if self._directory else ())}
        hint = suggestion(name, candidates)
        if not hint and len(candidates) <= _MOST_NAMES_SHOWN:
            names = self.names()
            hint = f" The adapters are {', '.join(names)}." if names else " No adapter is loaded."
        return UnknownAdapterError(f"There is no adapter named {name[:200]!r}.{hint}")
