"""Replaces loaded adapters as a training run saves them again."""

import threading
from collections.abc import Callable

from lorakit.base.errors import LorakitError, log
from lorakit.lora.folder_state import FolderState
from lorakit.lora.registry import AdapterRegistry, LocalAdapter
from lorakit.lora.source import AdapterSource

POLL_SECONDS = 1.0


class Watcher:
    """Polls, which works on network file systems too. A new folder in `adapter_dir` needs no watching."""

    def __init__(self, registry: AdapterRegistry, after_change: Callable[[], None]) -> None:
        self._registry = registry
        self._after_change = after_change
        self._last_seen: dict[str, FolderState | None] = {}
        self._refused: dict[str, FolderState | None] = {}
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="lorakit-watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def poll(self) -> None:
        seen = {}
        for adapter in self._registry.local_adapters():
            try:
                source = adapter.reopen()
            except LorakitError:  # its files are yet to come, are being replaced, or have gone
                continue
            seen[adapter.name] = source.state
            # A save writes its files one after the other, so all must have stood still since the last look.
            has_settled = source.state == self._last_seen.get(adapter.name)
            is_new = source.state not in (adapter.state, self._refused.get(adapter.name))
            if has_settled and is_new:
                self._refresh(adapter, source)
        self._last_seen = seen

    def _run(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            self.poll()

    def _refresh(self, adapter: LocalAdapter, source: AdapterSource) -> None:
        try:
            self._registry.refresh(adapter, source)
        except Exception as error:  # out of memory too, which must not end the watching
            self._refused[adapter.name] = source.state
            outcome = "keeps its loaded version" if adapter.state else "cannot be loaded"
            log.warning("The adapter %r %s. %s", adapter.name, outcome, error)
        else:
            log.info("The adapter %r was read again from %s.", adapter.name, source.label)
            self._after_change()
