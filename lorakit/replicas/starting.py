"""Starts the engines on Serve, and tells of a failure once."""

import logging
import re
import sys
from contextlib import AbstractContextManager, redirect_stderr
from typing import Any, TextIO

from ray import serve
from ray.serve.handle import DeploymentHandle

from lorakit.base.errors import LorakitError

_OUR_ERROR = re.compile(r"^lorakit\.[\w.]+Error: (.+)", re.MULTILINE)
# Its warnings stay, since they say why a start is slow: that a cluster has no room, for one.
_FROM_THE_CONTROLLER = re.compile(r"\(ServeController [^)]*\)\S* (?!WARNING)")


def start_serve_if_absent() -> None:
    """If it is running, its options are another's to choose."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    status = serve.status()
    if not (status.proxies or status.applications):
        quiet = {"log_level": "WARNING"}
        serve.start(proxy_location="Disabled", http_options={"host": "127.0.0.1"}, logging_config=quiet)


def start(engines: serve.Application, name: str) -> DeploymentHandle:
    try:
        return serve.run(engines, name=name, route_prefix=None)
    except RuntimeError as error:
        status = serve.status().applications.get(name)
        # Of what an engine raised, Serve keeps only the traceback's text.
        told = "\n".join(each.message for each in status.deployments.values()) if status else ""
        causes = _OUR_ERROR.findall(told)
        raise LorakitError(causes[-1] if causes else f"The replicas did not start. {told or error}") from None


def without_tracebacks() -> AbstractContextManager[Any]:
    """Ray prints the log of Serve's controller, which has two tracebacks for each attempt of each replica."""
    return redirect_stderr(_Hushed(sys.stderr))


class _Hushed:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_dropping = False

    def write(self, text: str) -> int:
        # print() writes the end of a line by itself.
        self._is_dropping = self._is_dropping if text == "\n" else bool(_FROM_THE_CONTROLLER.search(text))
        return len(text) if self._is_dropping else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
