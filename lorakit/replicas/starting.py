"""Starts the engines on Serve, and tells of a failure once."""

import logging
import re
import sys
from contextlib import AbstractContextManager, redirect_stderr
from typing import Any, TextIO

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.util.queue import Queue

from lorakit.base.errors import Detail, LorakitError
from lorakit.replicas.deployments import bind_engines
from lorakit.replicas.plan import Plan

# Its warnings stay, since they say why a start is slow: that a cluster has no room, for one.
_FROM_THE_CONTROLLER = re.compile(r"\(ServeController [^)]*\)\S* (?!WARNING)")


def start_serve_if_absent() -> None:
    """If it is running, its options are another's to choose."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    status = serve.status()
    if not (status.proxies or status.applications):
        quiet = {"log_level": "WARNING"}
        serve.start(proxy_location="Disabled", http_options={"host": "127.0.0.1"}, logging_config=quiet)


def start(plan: Plan, name: str) -> DeploymentHandle:
    # Of what an engine raises, Serve keeps only a traceback's text. The error itself comes by this queue.
    errors = Queue(actor_options={"num_cpus": 0})
    try:
        return serve.run(bind_engines(plan, errors), name=name, route_prefix=None)
    except RuntimeError as failure:
        if not errors.empty():
            raise errors.get() from None
        raise LorakitError("The replicas did not start. ", Detail(_status_of(name) or str(failure))) from None
    finally:
        errors.shutdown(force=True)


def _status_of(name: str) -> str:
    application = serve.status().applications.get(name)
    if application is None:
        return ""
    return "\n".join(deployment.message for deployment in application.deployments.values())


def without_tracebacks() -> AbstractContextManager[Any]:
    """Ray prints the log of Serve's controller, which has two tracebacks for each attempt of each replica."""
    return redirect_stderr(_WithoutControllerLog(sys.stderr))


class _WithoutControllerLog:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_dropping = False

    def write(self, text: str) -> int:
        if text != "\n":  # print() writes the end of a line by itself, and it shares that line's fate
            self._is_dropping = bool(_FROM_THE_CONTROLLER.search(text))
        return len(text) if self._is_dropping else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
