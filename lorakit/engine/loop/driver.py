"""Decides which thread steps: a blocked caller when it is alone, otherwise a background thread.

The right to touch the stepper is a turn. No lock is held during a turn, or between the calls of a
stream, so anyone may post a change at any time. It is applied at the end of the current turn.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from lorakit.base.errors import RequestError, log
from lorakit.engine.loop.interrupts import interrupts_deferred
from lorakit.engine.loop.stepper import Stepper

# How soon a caller that waits on another thread's step notices Ctrl-C.
_POLL_SECONDS = 0.05

BROKEN = "The engine failed in a way that it cannot recover from, and must be started again. Its log says why."


class Driver:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.is_broken = False
        self._changes: deque[Callable[[], None]] = deque()
        # Re-entrant, since collecting an abandoned stream posts its cancellation from wherever we are.
        self._state = threading.Condition(threading.RLock())
        self._turn: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self._blocked_callers = 0
        self._turn_started = 0.0

    @property
    def turn_seconds(self) -> float:
        """How long the current step, with its hooks, has taken so far."""
        return 0.0 if self._turn is None else time.monotonic() - self._turn_started

    def post(self, change: Callable[[], None]) -> None:
        """Apply a change now if no step is running, and otherwise when that ends. Never waits."""
        with interrupts_deferred():
            self._changes.append(change)
            if self._take_turn():
                self._end_turn()

    def flush(self) -> None:
        """Hand out the events that arose outside a step."""
        self.post(lambda: None)

    def refuse_inside_hook(self) -> None:
        if self._turn is threading.current_thread():
            raise RequestError("A hook cannot wait for an answer: the engine stands still until the hook returns.")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        self.refuse_inside_hook()
        with interrupts_deferred() as deliver_interrupt:
            self._count_caller(+1)
            try:
                while not ready():
                    if self._await_own_turn(ready):
                        self._step()
                    deliver_interrupt()
            finally:
                self._count_caller(-1)

    def close(self) -> None:
        self.post(self.stepper.close)
        this = threading.current_thread()
        if this is not self._turn and this is not self._background:
            with interrupts_deferred(), self._state:
                self._state.wait_for(lambda: self._turn is None and self._background is None)

    def _count_caller(self, change: int) -> None:
        with self._state:
            self._blocked_callers += change
            self._wake()

    def _await_own_turn(self, ready: Callable[[], bool]) -> bool:
        with self._state:
            if ready():
                return False
            if self._background is None and self._take_turn():
                return True
            self._state.wait(_POLL_SECONDS)
            return False

    def _take_turn(self) -> bool:
        with self._state:
            if self._turn is not None:
                return False
            self._turn_started = time.monotonic()
            self._turn = threading.current_thread()
            return True

    def _step(self) -> None:
        try:
            self.stepper.step()
        finally:
            self._end_turn()

    def _end_turn(self, with_events: bool = True) -> None:
        try:
            while not self._release_turn(with_events):
                while self._changes:
                    self._changes.popleft()()
                self.stepper.emit(with_events)
        except BaseException:  # Ctrl-C in a hook. The remaining events wait for the next turn
            if with_events:
                self._end_turn(with_events=False)
            raise

    def _release_turn(self, with_events: bool) -> bool:
        with self._state:
            if self._changes or self.stepper.has_output(with_events):
                return False
            self._turn = None
            self._wake()
            return True

    def _wake(self) -> None:
        if self._turn is None and self._background is None and self._needs_background():
            self._background = threading.Thread(target=self._step_in_background, name="lorakit", daemon=True)
            self._background.start()
        self._state.notify_all()

    def _needs_background(self) -> bool:
        shared = self._blocked_callers > 1
        return not self.is_broken and any(shared or sequence.unattended for sequence in self.stepper.sequences())

    def _step_in_background(self) -> None:
        # The thread ends with the work, so an idle engine has none and can simply be collected.
        while True:
            with self._state:
                self._state.wait_for(lambda: self._turn is None)
                if not self._needs_background():
                    self._background = None
                    self._state.notify_all()
                    return
                self._take_turn()
            try:
                self._step()
            except BaseException:  # the stepper could not even fail its requests, so its books are not to be trusted
                log.exception("The engine has stopped")
                self._break_down()

    def _break_down(self) -> None:
        """Callers notice as they poll, so that none is left waiting."""
        with self._state:
            self.is_broken = True
            if self._turn is threading.current_thread():
                self._turn = None
