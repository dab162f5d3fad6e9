"""Drops a client that has stopped reading, which would otherwise keep its reply in memory and its seat for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from lorakit.server import limits


class ConnectionWithWriteTimeout(H11Protocol):
    """asyncio pauses the writing when the client falls behind. From then on, the unsent bytes must dwindle."""

    _timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(limits.STALL_SECONDS, self._check_progress, unsent)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_progress(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._start_timer()
        else:
            self.transport.abort()
