"""Which version of an adapter each name means now."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from lorakit.base.checks import Checker, as_path
from lorakit.base.errors import AdapterError, UnknownAdapterError, log, suggestion, warn
from lorakit.base.events import AdapterEvent, TaskName, short
from lorakit.base.hooks import Hooks
from lorakit.display.wording import BASE
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.folder_state import FolderState
from lorakit.lora.memory import Weights
from lorakit.lora.reader import AdapterVersion, VersionReader
from lorakit.lora.source import AdapterSource, is_run_without_checkpoint, open_source

# Opens a local adapter's files as they are now. It takes `allow_pickle`.
Opener: TypeAlias = partial[AdapterSource]

_MOST_NAMES_SHOWN = 20
_MOST_REREADS = 10

_check = Checker(AdapterError)


@dataclass(eq=False)
class Entry:
    version: AdapterVersion
    from_directory: bool
    reopen: Opener | None  # None for a live model or a hub id
    state: FolderState | None  # of the files that the version was read from
    # A request had it read just after a write, so the rest of that save may still be to come.
    may_be_incomplete: bool = False
    refused_state: FolderState | None = None  # which need not be tried again


@dataclass(frozen=True)
class LocalAdapter:
    """What the watcher follows."""

    name: str
    reopen: Opener
    state: FolderState | None  # None for a run that has no checkpoint yet


class AdapterRegistry:
    """Safe to call from any thread. Files are read on the caller's, never on the one that steps."""

    def __init__(
        self, reader: VersionReader, directory: AdapterDirectory | None, hooks: Hooks, is_watched: bool = False
    ) -> None:
        self.memory = reader.memory
        self.entries: dict[str, Entry] = {}
        self._awaited: dict[str, Opener] = {}  # watched runs that have no checkpoint yet
        self._reader = reader
        self._directory = directory
        self._hooks = hooks
        self._is_watched = is_watched
        self._locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._making_a_lock = threading.Lock()

    def names(self) -> list[str]:
        """Those that requests can use."""
        loaded = [name for name, entry in list(self.entries.items()) if not self._is_deleted(name, entry)]
        fitting = [name for name, refusal in self._directory_refusals().items() if refusal is None]
        return sorted({*loaded, *fitting})

    def known_task(self, name: str) -> TaskName | None:
        """What one of the `names` is for. It reads no file."""
        entry = self.entries.get(name)
        if entry:
            return entry.version.capabilities.main_task
        return self._directory.tasks.get(name) if self._directory else None

    def refusals(self) -> dict[str, str]:
        """Why each of the directory's other adapters cannot be used. The reasons hold this machine's paths."""
        refusals = self._directory_refusals().items()
        return {name: refusal for name, refusal in refusals if refusal and name not in self.entries}

    @property
    def served_folder(self) -> Path | None:
        return self._directory.folder if self._directory else None

    def loaded_folders(self) -> list[Path]:
        """Where the adapters that were loaded by name have their weights."""
        named = [entry for entry in list(self.entries.values()) if not entry.from_directory]
        return [entry.state.weights_path.parent for entry in named if entry.state]

    def local_adapters(self) -> list[LocalAdapter]:
        """Without those that the directory's next request reads afresh anyway."""
        adapters = [LocalAdapter(name, reopen, None) for name, reopen in list(self._awaited.items())]
        for name, entry in list(self.entries.items()):
            is_evicted = entry.from_directory and not entry.version.weights.packed
            if entry.reopen and not is_evicted:
                adapters.append(LocalAdapter(name, entry.reopen, entry.state))
        return adapters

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
        self._check_name(name)
        if not isinstance(revision, str | None):
            raise _check.refuse("revision", "a string", revision)
        if not isinstance(subfolder, str | os.PathLike | None):
            raise _check.refuse("subfolder", "a path", subfolder)
        is_bare = revision is None and subfolder is None and tokenizer is None
        if self._is_watched and is_bare and name not in self.entries and is_run_without_checkpoint(source):
            warn(f"{source} has no checkpoint yet. {name!r} will be served as soon as one is saved there.")
            self._awaited[name] = _opener(source)
            return
        opened = open_source(source, revision, subfolder, tokenizer=tokenizer)
        if opened.choice:
            warn(opened.choice)
        reopen = _opener(source, subfolder=subfolder) if opened.state else None
        with self._lock_of(name):
            self._install_whole(name, opened, reopen, from_directory=False)

    def read(self, name: str, source: AdapterSource) -> AdapterVersion:
        """A version that no name means, which lasts while the caller holds it. If evicted, its files are read again."""
        return self._reader.read(name, source, from_directory=source.weights_path is not None, request_id=None)

    def load_for_request(self, name: str, source: str, within: Sequence[Path]) -> None:
        """Load a path or a hub id that a request gave in place of a name, unless that has been done."""
        self._check_name(name)
        if name in self.entries:
            return
        opened = open_source(source, allow_pickle=False, within=within)
        with self._lock_of(name):
            if opened.state:
                reopen = _opener(source, allow_pickle=False, within=within)
                self._install_for_request(name, reopen, from_directory=False)
            else:
                self._install(name, opened, None, from_directory=False)

    def unload(self, name: str) -> None:
        with self._lock_of(_check.text("An adapter's name", name)):
            entry = self.entries.pop(name, None)
            was_awaited = self._awaited.pop(name, None) is not None
        if entry:
            version = short(entry.version.weights.digest)
            self._hooks.emit(AdapterEvent, adapter=name, action="unload", version=version)
        elif not was_awaited:
            self.require_known(name)

    def knows(self, name: str) -> bool:
        """Whether an adapter has this name, even one that cannot be used."""
        is_in_directory = self._directory is not None and self._directory.holds(name)
        return name in self.entries or name in self._awaited or is_in_directory

    def means_base(self, name: object) -> bool:
        return isinstance(name, str) and name == BASE and not self.knows(name)

    def require_known(self, name: str) -> None:
        if not self.knows(name):
            raise self._unknown(name)

    def resolve(self, name: str, request_id: str | None = None) -> AdapterVersion:
        entry = self._usable(name)
        if entry and not entry.may_be_incomplete:
            return entry.version
        with self._lock_of(name):  # requests that arrive together read the files once
            entry = self._usable(name)
            if entry is None:
                entry = self._read_first(name, request_id)
            elif entry.may_be_incomplete:
                entry = self._read_rest_of_save(name, entry, request_id)
            return entry.version

    def reload(self, name: str) -> None:
        """Read an adapter from where it came. Nobody has named the file this time, so it may not be a pickle."""
        with self._lock_of(name):
            entry = self.entries.get(name)
            if entry is None:
                self.resolve(name)
            elif entry.reopen is None:
                raise AdapterError(f"{name!r} did not come from a folder, so loading it again needs its source.")
            else:
                reopen = partial(entry.reopen, allow_pickle=False)
                self._install_whole(name, reopen(), reopen, entry.from_directory)

    def refresh(self, adapter: LocalAdapter, source: AdapterSource) -> None:
        """Replace an adapter from its changed files, unless its name has come to mean something else."""
        with self._lock_of(adapter.name):
            entry = self.entries.get(adapter.name)
            reopen = entry.reopen if entry else self._awaited.get(adapter.name)
            if reopen is adapter.reopen:
                from_directory = entry is not None and entry.from_directory
                self._install(adapter.name, source, reopen, from_directory)

    def clear(self) -> None:
        self.entries.clear()
        self._awaited.clear()

    def _check_name(self, name: str) -> None:
        if not _check.text("An adapter's name", name).strip():
            raise AdapterError("An adapter's name cannot be empty.")
        if name == self._reader.base.name:
            raise AdapterError(f"{name!r} is the name of the base model. Give the adapter another.")

    def _directory_refusals(self) -> dict[str, str | None]:
        return self._directory.refusals(self._reader.base) if self._directory else {}

    def _is_deleted(self, name: str, entry: Entry) -> bool:
        return entry.from_directory and self._directory is not None and not self._directory.has_subfolder(name)

    def _usable(self, name: str) -> Entry | None:
        entry = self.entries.get(name)
        if entry is None or not entry.from_directory:
            return entry
        if self._is_deleted(name, entry):
            return None
        # An evicted adapter of the directory is read afresh, unless requests are waiting for it as it was.
        weights = entry.version.weights
        is_waited_for = bool(weights.leases) and not weights.error
        return entry if weights.packed or is_waited_for else None

    def _lock_of(self, name: str) -> threading.RLock:
        with self._making_a_lock:
            return self._locks.setdefault(name, threading.RLock())

    def _read_first(self, name: str, request_id: str | None) -> Entry:
        reopen = self._awaited.get(name)
        if reopen:
            if is_run_without_checkpoint(reopen.args[0]):
                raise UnknownAdapterError(f"The adapter {name!r} has no checkpoint yet. Try again when one is saved.")
            return self._install_for_request(name, reopen, from_directory=False, request_id=request_id)
        if self._directory is None or not self._directory.holds(name):
            self.entries.pop(name, None)
            raise self._unknown(name)
        reopen = self._directory.opener(name, self._reader.base)
        return self._install_for_request(name, reopen, from_directory=True, request_id=request_id)

    def _read_rest_of_save(self, name: str, entry: Entry, request_id: str | None) -> Entry:
        assert entry.state is not None
        assert entry.reopen is not None
        # Asked before the folder is looked at, so that no write can fall between the two.
        is_recent = entry.state.is_recent
        state = entry.state.now()
        if state == entry.state:
            entry.may_be_incomplete = is_recent
        elif not entry.state.was_incomplete(state):
            entry.may_be_incomplete = False  # following later saves is what watching is for
        elif state != entry.refused_state:
            try:
                return self._install_for_request(name, entry.reopen, entry.from_directory, request_id)
            except AdapterError as error:
                entry.refused_state = state
                log.warning("The adapter %r keeps its loaded version. %s", name, error)
        return entry

    def _install_for_request(
        self, name: str, reopen: Opener, from_directory: bool, request_id: str | None = None
    ) -> Entry:
        """Unlike a user who loads an adapter, a request can come at any moment of a save."""
        source = reopen()
        assert source.state is not None
        source.state.wait_for_quiet()
        if source.choice:
            log.warning("%s", source.choice)
        return self._install_whole(name, source, reopen, from_directory, request_id, for_request=True)

    def _install_whole(
        self,
        name: str,
        source: AdapterSource,
        reopen: Opener | None,
        from_directory: bool,
        request_id: str | None = None,
        for_request: bool = False,
    ) -> Entry:
        """Reads the folder again for as long as it changes while it is read."""
        for _ in range(_MOST_REREADS):
            try:
                return self._install(name, source, reopen, from_directory, request_id, for_request)
            except AdapterError:
                if reopen is None or source.state is None or not source.has_changed():
                    raise
            source.state.now().wait_for_quiet()
            source = reopen()
        return self._install(name, source, reopen, from_directory, request_id, for_request)

    def _install(
        self,
        name: str,
        source: AdapterSource,
        reopen: Opener | None,
        from_directory: bool,
        request_id: str | None = None,
        for_request: bool = False,
    ) -> Entry:
        started = time.perf_counter()
        action = "replace" if self._usable(name) else "load"
        is_recent = source.state is not None and source.state.is_recent
        version = self._reader.read(name, source, from_directory, request_id)
        entry = Entry(version, from_directory, reopen, source.state)
        # The watcher picks up the rest of a save by itself, and waits longer for it to end.
        entry.may_be_incomplete = for_request and is_recent and not self._is_watched
        self.entries[name] = entry
        self._awaited.pop(name, None)
        self._hooks.emit(
            AdapterEvent,
            adapter=name,
            action=action,
            version=short(version.weights.digest),
            seconds=time.perf_counter() - started,
            request_id=request_id,
        )
        return entry

    def _unknown(self, name: str) -> UnknownAdapterError:
        candidates = {*self.entries, *(self._directory.names() if self._directory else ())}
        hint = suggestion(name, candidates)
        if not hint and len(candidates) <= _MOST_NAMES_SHOWN:
            names = self.names()
            hint = f" The adapters are {', '.join(names)}." if names else " No adapter is loaded."
        return UnknownAdapterError(f"There is no adapter named {name[:200]!r}.{hint}")


def _opener(path: object, **options: Any) -> Opener:
    assert isinstance(path, str | os.PathLike)
    # Later a relative path may mean another folder, or none, and so pass for a hub id.
    return partial(open_source, as_path(path).absolute(), **options)
