"""Turns a process-wide switch off for a while."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Suspension:
    """Several threads may need the switch off at once.

    The last to leave puts back what the first found.
    """

    def __init__(self, is_enabled: Callable[[], bool], set_enabled: Callable[[bool], object]) -> None:
        self._is_enabled = is_enabled
        self._set_enabled = set_enabled
        self._lock = threading.Lock()
        self._holders = 0
        self._was_enabled = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._holders == 0:
                self._was_enabled = self._is_enabled()
                self._set_enabled(False)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._holders == 0:
                    self._set_enabled(self._was_enabled)


without_garbage_collection = Suspension(
    gc.isenabled,
    lambda enabled: gc.enable() if enabled else gc.disable(),
)
