"""Bounds the memory of images that are being decoded and cut into tiles, across all requests."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from lorakit.base.errors import RequestError
from lorakit.models.vision.decoding import MAX_PIXELS

_CANCEL_CHECK_SECONDS = 0.05
# Giving memory back takes tens of milliseconds, which a smaller claim is not worth.
_TRIM_FROM_PIXELS = 4_000_000


class PixelBudget:
    """Claims are granted in order of arrival, so that small images cannot starve a large one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._granted: dict[object, int] = {}

    @contextmanager
    def claim(
        self,
        pixels: int,
        cancelled: threading.Event | None = None,
        *,
        urgent: bool = False,
    ) -> Iterator[None]:
        """Wait until the pixels fit, and hold them. A claim over the limit runs alone.

        An `urgent` claim goes to the head of the queue.
        """
        ticket = object()
        try:
            with self._changed:
                self._waiting.insert(0 if urgent else len(self._waiting), ticket)
                self._wait_for_turn(ticket, pixels, cancelled or threading.Event())
            try:
                yield
            finally:
                if pixels >= _TRIM_FROM_PIXELS:
                    _give_back_freed_memory()
        finally:
            with self._changed:
                self._granted.pop(ticket, None)
                if ticket in self._waiting:
                    self._waiting.remove(ticket)
                self._changed.notify_all()

    def _wait_for_turn(self, ticket: object, pixels: int, cancelled: threading.Event) -> None:
        while not cancelled.is_set():
            if self._waiting[0] is ticket and self._fits(pixels):
                self._granted[ticket] = pixels
                self._waiting.popleft()
                self._changed.notify_all()  # the next in line may fit too
                return
            self._changed.wait(_CANCEL_CHECK_SECONDS)
        raise RequestError("The request was cancelled before its images were read.")

    def _fits(self, pixels: int) -> bool:
        return not self._granted or sum(self._granted.values()) + pixels <= self.limit


def _give_back_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, and the next image may come on another.

    Without this, every thread that has prepared a large image goes on holding half a gigabyte.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):  # musl has none, and needs none
            libc.malloc_trim(0)


# One for the process, since its engines share its memory.
PIXEL_BUDGET = PixelBudget(MAX_PIXELS)

if hasattr(os, "register_at_fork"):  # a child has none of the threads that hold claims
    os.register_at_fork(after_in_child=PIXEL_BUDGET.reset)
