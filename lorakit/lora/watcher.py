"""Replaces loaded adapters as a training run saves them again."""

import threading
from collections.abc import Callable

from lorakit.base.errors import LorakitError, log
from lorakit.lora.registry import AdapterRegistry, Entry

POLL_SECONDS = 1.0


class Watcher:
    """Polls, which works on network file systems too. A new folder in `adapter_dir` needs no watching."""

    def __init__(self, registry: AdapterRegistry, after_change: Callable[[], None]) -> None:
        self._registry = registry
        self._after_change = after_change
        self._seen: dict[str, object] = {}
        self._refused: dict[str, object] = {}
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
        for name, entry in list(self._registry.entries.items()):
            if entry.version.weights.packed or not entry.from_directory:  # an evicted one is read afresh anyway
                self._check(name, entry)

    def _run(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            self.poll()

    def _check(self, name: str, entry: Entry) -> None:
        try:
            source = entry.reopen() if entry.reopen else None
        except LorakitError:  # its files are being replaced, or have gone
            source = None
        stamp = source.stamp() if source else None
        # Weights and config are written one after the other, so both must have stood still since the last look.
        settled, self._seen[name] = self._seen.get(name) == stamp, stamp
        if source is None or not settled or stamp in (entry.stamp, self._refused.get(name)):
            return
        try:
            self._registry.refresh(name, entry, source)
        except Exception as error:  # out of memory too, which must not end the watching
            self._refused[name] = stamp
            log.warning("The adapter %r keeps its loaded version. %s", name, error)
        else:
            log.info("The adapter %r was read again from %s.", name, source.label)
            self._after_change()
