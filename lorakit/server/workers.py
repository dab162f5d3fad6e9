"""Threads for work that would stall the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


class Workers:
    """The threads start when they are first needed, and end when this is collected."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"lorakit-{name}")
        # Callers wait here and not in the pool's queue, which would keep a cancelled one's arguments in memory.
        self._free_threads = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[], _Result], interrupt: Callable[[], None] | None = None) -> _Result:
        """A thread cannot be stopped. So a caller that is cancelled calls `interrupt`, and waits for the work's end.

        That way a request holds its seat and its memory for as long as anything is being done for it.
        """
        async with self._free_threads:
            outcome = self._pool.submit(work)
            try:
                return await asyncio.wrap_future(outcome)
            except asyncio.CancelledError:
                if interrupt:
                    interrupt()
                await asyncio.gather(asyncio.wrap_future(outcome), return_exceptions=True)
                raise
            finally:
                del outcome  # its error's traceback has this frame, and that cycle would keep the request's adapter
