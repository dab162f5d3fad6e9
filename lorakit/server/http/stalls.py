"""Drops a client that has stopped reading, which would otherwise keep its reply in memory and its seat for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from lorakit.server.http import limits


class ImpatientProtocol(H11Protocol):
    _alarm: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_expecting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def _expect_progress(self) -> None:
        self._alarm = self.loop.call_later(limits.STALL_SECONDS, self._check, self.transport.get_write_buffer_size())

    def _stop_expecting(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._expect_progress()
        else:
            self.transport.abort()
