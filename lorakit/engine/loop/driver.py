"""Decides which thread steps: a blocked caller when it is alone, otherwise a background thread.

The right to touch the stepper is called a turn, and one thread at a time has it. No lock is held
during a turn, or between the reads of a stream. So anyone may post a change, such as a new request,
at any time, and it is applied at the end of the current turn.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from lorakit.base.errors import RequestError, log
from lorakit.engine.loop.forks import ForkGuard
from lorakit.engine.loop.interrupts import interrupts_deferred
from lorakit.engine.loop.stepper import Stepper

# How soon a caller that waits on another thread's step notices Ctrl-C.
_POLL_SECONDS = 0.05

BROKEN = "The engine cannot recover from a failure, and must be started again. Its log says why."


class Driver:
    def __init__(self, stepper: Stepper, fork_guard: ForkGuard) -> None:
        self.stepper = stepper
        self.fork_guard = fork_guard
        self.is_broken = False
        self._changes: deque[Callable[[], None]] = deque()
        # Re-entrant, since the garbage collector can cancel an abandoned stream at any line.
        self._condition = threading.Condition(threading.RLock())
        self._turn_holder: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self._blocked_callers = 0
        self._turn_started = 0.0

    @property
    def turn_seconds(self) -> float:
        """How long the current step, with its hooks, has taken so far."""
        return 0.0 if self._turn_holder is None else time.monotonic() - self._turn_started

    def post(self, change: Callable[[], None]) -> None:
        """Apply a change now if no step is running, and otherwise when that ends. Never waits."""
        if self.fork_guard.is_unusable:
            return  # only the cancellation of a dropped stream gets this far, and must not raise
        with interrupts_deferred():
            self._changes.append(change)
            if self._take_turn():
                self._end_turn()

    def flush(self) -> None:
        """Hand out the events that arose outside a step."""
        self.post(lambda: None)

    def refuse_inside_hook(self) -> None:
        if self._turn_holder is threading.current_thread():
            raise RequestError(
                "A hook cannot wait for an answer: the engine stands still until the hook returns.",
            )

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Block until `ready()`, and run steps meanwhile unless the background thread does."""
        self.refuse_inside_hook()
        with interrupts_deferred() as deliver_interrupt:
            self._count_caller(+1)
            try:
                while not ready():
                    if self._try_for_turn(ready):
                        self._step()
                    deliver_interrupt()
            finally:
                self._count_caller(-1)

    def close(self) -> None:
        self.post(self.stepper.close)
        if threading.current_thread() in (self._turn_holder, self._background):
            return  # it would wait for itself
        with interrupts_deferred(), self._condition:
            self._condition.wait_for(self._is_at_rest)

    def _is_at_rest(self) -> bool:
        return self._turn_holder is None and self._background is None

    def _count_caller(self, increment: int) -> None:
        with self._condition:
            self._blocked_callers += increment
            self._wake()

    def _try_for_turn(self, ready: Callable[[], bool]) -> bool:
        """Says whether the caller got a turn. If it did not, this has waited a little for news."""
        with self._condition:
            if ready():
                return False
            if self._background is None and self._take_turn():
                return True
            self._condition.wait(_POLL_SECONDS)
            return False

    def _take_turn(self) -> bool:
        with self._condition:
            if self._turn_holder is not None:
                return False
            self._turn_started = time.monotonic()
            self._turn_holder = threading.current_thread()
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
                    change = self._changes.popleft()
                    change()
                self.stepper.deliver_output(with_events)
        except BaseException:  # Ctrl-C in a hook. The remaining events wait for the next turn
            if with_events:
                self._end_turn(with_events=False)
            raise

    def _release_turn(self, with_events: bool) -> bool:
        """Refuses while changes or output are waiting: nobody else might come to handle them."""
        with self._condition:
            if self._changes or self.stepper.has_output(with_events):
                return False
            self._turn_holder = None
            self._wake()
            return True

    def _wake(self) -> None:
        if self._is_at_rest() and self._needs_background():
            self._background = threading.Thread(
                target=self._step_in_background,
                name="lorakit",
                daemon=True,
            )
            self._background.start()
        self._condition.notify_all()

    def _needs_background(self) -> bool:
        if self.is_broken:
            return False
        sequences = self.stepper.sequences()
        if self._blocked_callers > 1:
            return bool(sequences)
        return any(sequence.is_awaited for sequence in sequences)

    def _step_in_background(self) -> None:
        # The thread ends with the work, so an idle engine has none and can simply be collected.
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._turn_holder is None)
                if not self._needs_background():
                    self._background = None
                    self._condition.notify_all()
                    return
                self._take_turn()
            try:
                self._step()
            except BaseException:
                # The stepper could not even fail its requests, so its state cannot be trusted.
                log.exception("The engine has stopped")
                self._break_down()

    def _break_down(self) -> None:
        """Callers notice as they poll, so that none is left waiting."""
        with self._condition:
            self.is_broken = True
            if self._turn_holder is threading.current_thread():
                self._turn_holder = None
