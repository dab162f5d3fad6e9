"""The caller's end of a call. Streamed or not, blocking or awaited, it reads from an inbox."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from lorakit.base.errors import GenerationError
from lorakit.engine.loop.driver import BROKEN, Driver
from lorakit.engine.sequence import Sequence
from lorakit.results import Completion, Delta

# Jupyter acts on an interrupt only when its event loop next wakes.
_WAKE_SECONDS = 0.5


@dataclass(frozen=True)
class Call:
    """Checked requests that have not been submitted yet."""

    owner: object  # an `Engine` closes when it is collected, and so must outlive its calls
    driver: Driver
    sequences: list[Sequence]
    is_batch: bool


class Inbox:
    """Where the deltas of one call arrive. With a `loop`, they can be awaited on it.

    The sequences refer only to its queue, so an abandoned stream is collected at once.
    """

    def __init__(
        self,
        call: Call,
        streaming: bool,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.call = call
        self.completions: dict[int, Completion] = {}
        self._deltas: deque[Delta] = deque()
        self._arrived = asyncio.Event()
        self._closed = False
        deliver = partial(_deliver, self._deltas, loop, self._arrived)
        for index, sequence in enumerate(call.sequences):
            sequence.index = index
            sequence.deliver = deliver
            sequence.streaming = streaming
            sequence.is_awaited = loop is not None

    @property
    def exhausted(self) -> bool:
        return self._closed or len(self.completions) == len(self.call.sequences)

    def submit(self) -> None:
        self.call.driver.post(partial(self.call.driver.stepper.submit, self.call.sequences))

    def wait(self) -> None:
        """Block until there is a delta to pop, or the inbox is exhausted."""
        self.call.driver.fork_guard.check()
        if not self._ready():
            self.call.driver.wait_until(self._ready)

    async def arrival(self) -> None:
        """`wait`, for a coroutine."""
        self.call.driver.fork_guard.check()
        while not self._ready():
            alarm = asyncio.get_running_loop().call_later(_WAKE_SECONDS, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                alarm.cancel()
            self._arrived.clear()

    def pop(self) -> Delta:
        """Raises a lone request's failure. In a batch, that is in its Completion instead."""
        delta = self._deltas.popleft()
        if delta.completion:
            self.completions[delta.index] = delta.completion
            error = self.call.sequences[delta.index].error
            if error and not self.call.is_batch:
                raise GenerationError(error)
        return delta

    def result(self) -> Completion | list[Completion]:
        completions = [self.completions[index] for index in range(len(self.completions))]
        return completions if self.call.is_batch else completions[0]

    def cancel(self) -> None:
        """Each unfinished answer still gets its last delta."""
        if not self.exhausted:
            self.call.driver.post(partial(self.call.driver.stepper.cancel, self.call.sequences))

    def close(self) -> None:
        self.cancel()
        self._closed = True

    def _ready(self) -> bool:
        if self.exhausted or self._deltas:
            return True
        if self.call.driver.is_broken:
            raise GenerationError(BROKEN)
        return False


def _deliver(
    deltas: deque[Delta],
    loop: asyncio.AbstractEventLoop | None,
    arrived: asyncio.Event,
    delta: Delta,
) -> None:
    deltas.append(delta)
    if loop:
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to wake
            loop.call_soon_threadsafe(arrived.set)


class Stream:
    """An iterator of deltas. Closing it, or dropping it, cancels what has not finished."""

    def __init__(self, call: Call) -> None:
        self._inbox = Inbox(call, streaming=True)
        try:
            self._inbox.submit()
        except BaseException:  # Ctrl-C: a notebook keeps the traceback, and this object with it
            self.close()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            self._inbox.wait()
            if self._inbox.exhausted:
                raise StopIteration
            return self._inbox.pop()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # the engine has closed itself by then, and this module's names may be gone
            return
        with suppress(AttributeError):  # interrupted before it had an inbox
            self.close()

    def close(self) -> None:
        self._inbox.close()


class AsyncStream:
    """The same for `async for`. It starts at the first delta, or when it is awaited."""

    def __init__(self, prepare: Callable[[], Call]) -> None:
        self._inbox: Inbox | None = None
        self._prepare: Callable[[], Call] | None = prepare

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        try:
            await self._start()
            if self._inbox:
                await self._inbox.arrival()
            if self._inbox is None or self._inbox.exhausted:
                raise StopAsyncIteration
            return self._inbox.pop()
        except BaseException:
            self.close()
            raise

    async def __aenter__(self) -> Self:
        return await self._start()

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # as in Stream
            self.close()

    def close(self) -> None:
        self._prepare = None
        if self._inbox:
            self._inbox.close()

    async def aclose(self) -> None:
        self.close()

    async def _start(self) -> Self:
        if self._prepare:
            # Tokenising and reading an adapter would stall every other task on the loop.
            call = await asyncio.to_thread(self._prepare)
            if self._prepare is not None:  # not closed meanwhile
                self._prepare = None
                self._inbox = Inbox(call, streaming=True, loop=asyncio.get_running_loop())
                self._inbox.submit()
        return self


def complete(call: Call) -> Completion | list[Completion]:
    call.driver.refuse_inside_hook()  # first, since submitting would call that hook again
    inbox = Inbox(call, streaming=False)
    try:
        inbox.submit()
        while not inbox.exhausted:
            inbox.wait()
            inbox.pop()
        return inbox.result()
    finally:
        inbox.close()


async def acomplete(prepare: Callable[[], Call]) -> Completion | list[Completion]:
    call = await asyncio.to_thread(prepare)
    inbox = Inbox(call, streaming=False, loop=asyncio.get_running_loop())
    try:
        inbox.submit()
        while not inbox.exhausted:
            await inbox.arrival()
            inbox.pop()
        return inbox.result()
    finally:
        inbox.close()
