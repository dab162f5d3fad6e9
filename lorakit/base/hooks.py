"""Collects events from any thread, and hands them to their listeners between steps."""

import threading
import time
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
    callback: Callable[[Any], object] | None  # None once it is removed, when events may still be pending
    has_failed: bool = False

    def notify(self, event: Event) -> None:
        try:
            if callback := self.callback:
                callback(event)
        except BaseException as error:
            # Ctrl-C, sys.exit() and a debugger's quit are meant for the program, whose thread is the main one.
            leaving = not isinstance(error, Exception) or type(error).__name__ == "BdbQuit"
            if leaving and threading.current_thread() is threading.main_thread():
                raise
            if not self.has_failed:
                log.exception("A hook raised on a %r event. It stays on, and is not reported again.", event.kind)
            self.has_failed = True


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
        with self._changing:
            for each in EVENT_TYPES if kind == "*" else (kind,):
                self._listeners[each] += (listener,)
        return Hook(partial(self._remove, listener))

    def wants(self, event_type: type[Event]) -> bool:
        """Ask before gathering an event's fields, so that with no listener they cost nothing."""
        return bool(self._listeners[event_type.kind])

    def emit(self, event_type: type[Event], **fields: Any) -> None:
        if listeners := self._listeners[event_type.kind]:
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
