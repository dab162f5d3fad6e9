"""Puts Ctrl-C off until the engine's books are in order."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Hold SIGINT until the block ends, or until it calls the function that it is given."""
    # Only the main thread ever sees a KeyboardInterrupt.
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if on_main_thread else None
    if not callable(handler):
        yield lambda: None
        return
    pending: list[FrameType | None] = []

    def deliver() -> None:
        if pending:
            pending.clear()
            handler(signal.SIGINT, None)

    signal.signal(signal.SIGINT, lambda number, frame: pending.append(None))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()
