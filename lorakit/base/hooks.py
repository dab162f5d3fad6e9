"""Collects events from any thread, and hands them to their listeners between steps."""

import threading
import time
from bdb import BdbQuit
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError, log
from lorakit.base.events import EVENT_TYPES, Event

_check = Checker(OptionError)


class Hook:
    """A listener's handle. `remove()` it, or leave its `with` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove = remove

    def remove(self) -> None:
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


@dataclass(eq=False)
class _Listener:
    callback: Callable[[Any], object] | None  # None once removed: events may still be pending
    has_failed: bool = False

    def notify(self, event: Event) -> None:
        callback = self.callback  # another thread may remove it meanwhile
        if callback is None:
            return
        try:
            callback(event)
        except BaseException as error:
            if _ends_the_program(error):
                raise
            if not self.has_failed:
                message = "A hook raised on a %r event. It stays on, and is not reported again."
                log.exception(message, event.kind)
            self.has_failed = True


def _ends_the_program(error: BaseException) -> bool:
    """Ctrl-C, sys.exit() and a debugger's quit do, but only on the main thread."""
    is_exit = isinstance(error, BdbQuit) or not isinstance(error, Exception)
    return is_exit and threading.current_thread() is threading.main_thread()


class Hooks:
    def __init__(self) -> None:
        self.step = 0
        self.pending: deque[tuple[_Listener, Event]] = deque()
        self._listeners: dict[str, tuple[_Listener, ...]] = dict.fromkeys(EVENT_TYPES, ())
        self._changing = threading.RLock()

    def add(self, kind: str, callback: Callable[[Any], object]) -> Hook:
        _check.choice("kind", kind, [*EVENT_TYPES, "*"])
        if not callable(callback):
            raise _check.refuse("callback", "a function of one event", callback)
        listener = _Listener(callback)
        kinds = list(EVENT_TYPES) if kind == "*" else [kind]
        with self._changing:
            for each in kinds:
                self._listeners[each] += (listener,)
        return Hook(partial(self._remove, listener))

    def wants(self, event_type: type[Event]) -> bool:
        """Ask before gathering an event's fields, so that with no listener they cost nothing."""
        return bool(self._listeners[event_type.kind])

    def emit(self, event_type: type[Event], **fields: Any) -> None:
        listeners = self._listeners[event_type.kind]
        if listeners:
            event = event_type(step=self.step, time=time.time(), **fields)
            self.pending.extend((listener, event) for listener in listeners)

    def dispatch(self) -> None:
        while self.pending:
            listener, event = self.pending.popleft()
            listener.notify(event)

    def _remove(self, listener: _Listener) -> None:
        listener.callback = None
        with self._changing:
            for kind, listeners in self._listeners.items():
                self._listeners[kind] = tuple(other for other in listeners if other is not listener)
