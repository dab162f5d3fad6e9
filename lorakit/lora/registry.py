"""Which version of an adapter each name means now.

A request holds its version by reference, and that is all there is to a pin: a replaced or unloaded
version is freed when its last request lets go.
"""

import threading
import time
import weakref
from dataclasses import dataclass

from lorakit.checks import Checker
from lorakit.errors import AdapterError, UnknownAdapterError, suggestion, warn
from lorakit.events import AdapterEvent, short
from lorakit.hooks import Hooks
from lorakit.kernels.backend import Backend, PackedAdapter
from lorakit.lora.base import Base
from lorakit.lora.config import read_config
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.source import find_files
from lorakit.lora.weights import read_weights

_MOST_NAMES_SHOWN = 20

_check = Checker(AdapterError)


@dataclass(frozen=True, eq=False)
class AdapterVersion:
    digest: bytes
    packed: PackedAdapter


class AdapterRegistry:
    """Safe to call from any thread. Files are read on the caller's, never on the one that steps."""

    def __init__(self, backend: Backend, base: Base, directory: AdapterDirectory | None, hooks: Hooks) -> None:
        self._hooks = hooks
        self._backend = backend
        self._base = base
        self._directory = directory
        self._named: dict[str, AdapterVersion] = {}
        self._resident: weakref.WeakValueDictionary[bytes, AdapterVersion] = weakref.WeakValueDictionary()
        self._first_use = threading.Lock()

    def names(self) -> list[str]:
        return sorted({*self._named, *(self._directory.offered(self._base) if self._directory else ())})

    def resident(self) -> list[AdapterVersion]:
        """Every version in memory, those that only running requests hold included."""
        return [version for reference in self._resident.valuerefs() if (version := reference())]

    def load(self, name: str, source: object) -> None:
        if not _check.text("An adapter's name", name).strip():
            raise AdapterError("An adapter's name cannot be empty.")
        if name == self._base.name:
            raise AdapterError(f"{name!r} is the name of the base model. Give the adapter another.")
        self._install(name, source)

    def _install(self, name: str, source: object) -> AdapterVersion:
        started = time.perf_counter()
        version = self._read(source)
        action, self._named[name] = "replace" if name in self._named else "load", version
        seconds = time.perf_counter() - started
        self._hooks.emit(AdapterEvent, adapter=name, action=action, version=short(version.digest), seconds=seconds)
        return version

    def unload(self, name: str) -> None:
        _check.text("An adapter's name", name)
        if version := self._named.pop(name, None):
            self._hooks.emit(AdapterEvent, adapter=name, action="unload", version=short(version.digest))
        elif name not in self.names():
            raise self._unknown(name)

    def resolve(self, name: str) -> AdapterVersion:
        if version := self._named.get(name):
            return version
        folder = self._directory.find(name, self._base) if self._directory else None
        if folder is None:
            raise self._unknown(name)
        with self._first_use:  # requests that arrive together read the file once
            return self._named.get(name) or self._install(name, folder)

    def clear(self) -> None:
        self._named.clear()

    def _read(self, source: object) -> AdapterVersion:
        files = find_files(source)
        config = read_config(files.config)
        weights = read_weights(files.weights, config, self._base)
        if self._base.is_other_than(config.base_name):
            warn(f"{source} was trained on {config.base_name}. Its shapes fit {self._base.name}, so it is loaded.")
        if known := self._resident.get(weights.digest):
            return known
        version = AdapterVersion(weights.digest, self._backend.pack_adapter(weights.sites))
        return self._resident.setdefault(weights.digest, version)

    def _unknown(self, name: str) -> UnknownAdapterError:
        candidates = {*self._named, *(self._directory.names() if self._directory else ())}
        hint = suggestion(name, candidates)
        if not hint and len(candidates) <= _MOST_NAMES_SHOWN:
            names = self.names()
            hint = f" The adapters are {', '.join(names)}." if names else " No adapter is loaded."
        return UnknownAdapterError(f"There is no adapter named {name[:200]!r}.{hint}")
