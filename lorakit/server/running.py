"""Runs the application on uvicorn."""

import asyncio
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Self, cast

import uvicorn

from lorakit.engine.engine import Engine
from lorakit.errors import LorakitError
from lorakit.server.app import create_app
from lorakit.server.listening import bind, url_of

_GRACE_SECONDS = 4


class Server(uvicorn.Server):
    """Lets answers finish for a few seconds when it stops. Then `give_up` ends them, so that each gets a 503."""

    def __init__(self, engine: Engine, give_up: Callable[[], None] = lambda: None) -> None:
        # With no log config, uvicorn leaves the process's logging as it finds it.
        options: dict[str, Any] = {
            "log_config": None,
            "lifespan": "off",
            "timeout_graceful_shutdown": 2 * _GRACE_SECONDS,
        }
        super().__init__(uvicorn.Config(create_app(engine), **options))
        self._give_up = give_up

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._give_up)
        await super().shutdown(sockets)


class BackgroundServer:
    """Has a thread and an event loop of its own, so it runs beside a notebook's."""

    def __init__(self, engine: Engine, host: str, port: int) -> None:
        # FastAPI's caches outlive the application, and must not keep the weights alive.
        self._server = server = Server(cast(Engine, weakref.proxy(engine)))
        listener = bind(host, port)
        self.url = url_of(listener)
        self.port: int = listener.getsockname()[1]
        self._thread = threading.Thread(target=server.run, args=([listener],), name="lorakit-http", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(engine, _stop, server, self._thread)
        while not server.started:
            if not self._thread.is_alive():
                listener.close()
                raise LorakitError(f"The server at {self.url} did not start.")
            time.sleep(0.01)

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<lorakit server at {self.url}>"


def _stop(server: uvicorn.Server, thread: threading.Thread) -> None:
    server.should_exit = True
    if thread is not threading.current_thread():
        thread.join(3 * _GRACE_SECONDS)
