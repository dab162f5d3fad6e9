"""Collects events from any thread, and hands them to their listeners between steps."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from lorakit.checks import Checker
from lorakit.errors import OptionError, log
from lorakit.events import EVENT_TYPES, Event

_check = Checker(OptionError)


class Hook:
    """A listener's handle. `remove()` it, call it, or leave its `with` block."""

    def __init__(self, hooks: "Hooks", kinds: tuple[str, ...], callback: Callable[[Any], object]) -> None:
        self.kinds = kinds
        self._hooks = hooks
        self._callback: Callable[[Any], object] | None = callback
        self._has_failed = False

    def remove(self) -> None:
        self._callback = None
        self._hooks.remove(self)

    __call__ = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def notify(self, event: Event) -> None:
        try:
            if callback := self._callback:
                callback(event)
        except BaseException as error:
            # Ctrl-C, sys.exit() and a debugger's quit are meant for the program, whose thread is the main one.
            leaving = not isinstance(error, Exception) or type(error).__name__ == "BdbQuit"
            if leaving and threading.current_thread() is threading.main_thread():
                raise
            if not self._has_failed:
                log.exception("A hook raised on a %r event. It stays on, and is not reported again.", event.kind)
            self._has_failed = True


class Hooks:
    def __init__(self) -> None:
        self.step = 0
        self.pending: deque[tuple[Hook, Event]] = deque()
        self._listeners: dict[str, tuple[Hook, ...]] = dict.fromkeys(EVENT_TYPES, ())
        self._changing = threading.RLock()

    def add(self, kind: str, callback: Callable[[Any], object]) -> Hook:
        _check.choice("kind", kind, [*EVENT_TYPES, "*"])
        if not callable(callback):
            raise _check.refuse("callback", "a function of one event", callback)
        hook = Hook(self, tuple(EVENT_TYPES) if kind == "*" else (kind,), callback)
        with self._changing:
            for each in hook.kinds:
                self._listeners[each] += (hook,)
        return hook

    def remove(self, hook: Hook) -> None:
        with self._changing:
            for kind in hook.kinds:
                self._listeners[kind] = tuple(other for other in self._listeners[kind] if other is not hook)

    def wants(self, event_type: type[Event]) -> bool:
        """Ask before gathering an event's fields, so that with no listener they cost nothing."""
        return bool(self._listeners[event_type.kind])

    def emit(self, event_type: type[Event], **fields: Any) -> None:
        if listeners := self._listeners[event_type.kind]:
            event = event_type(step=self.step, time=time.time(), **fields)
            self.pending.extend((hook, event) for hook in listeners)

    def dispatch(self) -> None:
        while self.pending:
            hook, event = self.pending.popleft()
            hook.notify(event)
