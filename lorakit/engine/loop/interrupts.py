"""Puts Ctrl-C off until the engine's state is consistent."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class _Deferral:
    """A SIGINT handler that only takes note."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self._pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._pending = True

    def deliver(self) -> None:
        if self._pending:
            self._pending = False
            self.handler(signal.SIGINT, None)


def _current_handler() -> object:
    if threading.current_thread() is not threading.main_thread():
        return None  # only the main thread ever sees a KeyboardInterrupt
    return signal.getsignal(signal.SIGINT)


@contextmanager
def interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Hold SIGINT until the block ends, or until it calls the function that it is given."""
    handler = _current_handler()
    if not callable(handler) or isinstance(handler, _Deferral):
        yield lambda: None
        return
    deferral = _Deferral(handler)
    signal.signal(signal.SIGINT, deferral)
    try:
        yield deferral.deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deferral.deliver()


@contextmanager
def interrupts_allowed() -> Iterator[None]:
    """Lift a deferral for a user's own code, which may never return otherwise."""
    deferral = _current_handler()
    if not isinstance(deferral, _Deferral):
        yield
        return
    try:
        signal.signal(signal.SIGINT, deferral.handler)
        yield
    finally:
        signal.signal(signal.SIGINT, deferral)
