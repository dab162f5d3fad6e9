"""Runs the application on uvicorn."""

import asyncio
import signal
import socket
import threading
import time
from contextlib import AbstractContextManager, ExitStack, closing
from types import FrameType
from typing import Any, Self

import uvicorn

from lorakit.base.errors import LorakitError
from lorakit.engine.core import EngineCore
from lorakit.server.app import open_app
from lorakit.server.http.listening import bind, is_loopback, url_of
from lorakit.server.http.write_timeout import ConnectionWithWriteTimeout
from lorakit.server.options import ServerOptions
from lorakit.server.service.engine_service import EngineService
from lorakit.server.service.protocol import Service

# How long answers get after Ctrl-C or close(), and then how long their errors get to reach the clients.
_GRACE_SECONDS = 4
# Longer than clients and load balancers keep a connection, so that it is never closed under a request.
_KEEP_ALIVE_SECONDS = 75
_POLL_SECONDS = 0.02


class Server(uvicorn.Server):
    """When it stops, it takes no more connections and lets answers finish for a while. The rest get a 503."""

    def __init__(
        self, service: AbstractContextManager[Service], listener: socket.socket, options: ServerOptions
    ) -> None:
        self._listener = listener
        self._drain_seconds = min(options.drain_seconds, _GRACE_SECONDS)
        self._options = options
        with ExitStack() as held:
            self._service = held.enter_context(service)
            on_loopback = is_loopback(listener.getsockname()[0])
            app = held.enter_context(open_app(self._service, options, on_loopback))
            self._resumed: asyncio.Event = app.state.shared.resumed
            self._held = held.pop_all()
        config = uvicorn.Config(
            app,
            http=ConnectionWithWriteTimeout,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            log_config=None,  # which leaves the process's logging as it is
            access_log=False,
            lifespan="off",
            ws="none",
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        with self._held:
            self.run([self._listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM:
            # uvicorn would raise it again at the end, and nothing would be closed.
            self._drain_seconds = self._options.drain_seconds
            self.should_exit = True
        elif self.should_exit and self._drain_seconds:
            # At a second Ctrl-C, uvicorn would cut the answers off, with a traceback for each.
            self._drain_seconds = 0
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.config.timeout_graceful_shutdown = int(self._drain_seconds + _GRACE_SECONDS) + 2
        self._resumed.set()  # nobody can ask for that any more
        deadline = asyncio.create_task(self._give_up_in_time())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _give_up_in_time(self) -> None:
        started = time.monotonic()
        while time.monotonic() - started < self._drain_seconds:  # which a signal's handler may shorten
            await asyncio.sleep(_POLL_SECONDS)
        self._service.give_up()
        await asyncio.sleep(_GRACE_SECONDS)
        # These have stopped sending or reading. At its own deadline, uvicorn would log a traceback for each.
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class BackgroundServer:
    """Has a thread and an event loop of its own, so it runs beside a notebook's."""

    def __init__(self, core: EngineCore, host: str, port: int, **options: Any) -> None:
        parsed = ServerOptions.parse(options)
        listener = bind(host, port)
        try:
            server = Server(closing(EngineService(core, parsed)), listener, parsed)
        except BaseException:
            listener.close()
            raise
        self.url = url_of(listener)
        self.port: int = listener.getsockname()[1]
        self._thread = threading.Thread(target=server.serve_until_stopped, name="lorakit-http", daemon=True)
        self._thread.start()
        self._server = server
        while not server.started:
            if not self._thread.is_alive():
                listener.close()
                raise LorakitError(f"The server at {self.url} did not start.")
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._server.should_exit = True
        if self._thread is not threading.current_thread():
            self._thread.join(3 * _GRACE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<lorakit server at {self.url}>"
