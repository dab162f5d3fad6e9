"""Runs the application on uvicorn."""

import threading
import time
import weakref
from typing import Self, cast

import uvicorn

from lorakit.engine.engine import Engine
from lorakit.errors import LorakitError
from lorakit.server.app import create_app
from lorakit.server.listening import bind, url_of

_GRACE_SECONDS = 5


def create_server(engine: Engine) -> uvicorn.Server:
    # With no log config, uvicorn leaves the process's logging as it finds it.
    config = uvicorn.Config(
        create_app(engine), log_config=None, lifespan="off", timeout_graceful_shutdown=_GRACE_SECONDS
    )
    return uvicorn.Server(config)


class BackgroundServer:
    """Has a thread and an event loop of its own, so it runs beside a notebook's."""

    def __init__(self, engine: Engine, host: str, port: int) -> None:
        # FastAPI's caches outlive the application, and must not keep the weights alive.
        self._server = server = create_server(cast(Engine, weakref.proxy(engine)))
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
        thread.join(2 * _GRACE_SECONDS)
