"""Renders adapters' chat templates in processes of their own.

Jinja's sandbox keeps a template from files and from Python, but not from `9 ** 9 ** 9` or a string that doubles.
Only a process can be stopped in the middle of those.
"""

import json
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakit.errors import RequestError

_MOST_SECONDS = 2.0
_MOST_WORKERS = 4
# A template may add this much to its input, which may itself grow by escapes and indents.
_MOST_ADDED_CHARACTERS, _MOST_GROWTH = 2**20, 4


class TemplateSandbox:
    """Workers start on first use, and end when this is collected."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._places = threading.Semaphore(_MOST_WORKERS)
        weakref.finalize(self, _stop_all, self._idle)

    def render(self, template: str, variables: dict[str, Any]) -> str:
        characters = _MOST_ADDED_CHARACTERS + _MOST_GROWTH * len(json.dumps(variables))
        job = {"template": template, "variables": variables, "seconds": _MOST_SECONDS, "characters": characters}
        with self._places:
            reply = self._ask(json.dumps(job).encode() + b"\n")
        if "error" in reply:
            raise RequestError(reply["error"])
        return reply["text"]

    def _ask(self, job: bytes) -> dict[str, str]:
        worker, line = self._take_worker(), b""
        assert worker.stdin
        assert worker.stdout
        try:
            with suppress(BrokenPipeError):
                worker.stdin.write(job)
                worker.stdin.flush()
                line = worker.stdout.readline()
        finally:
            if line.endswith(b"\n"):
                self._idle.append(worker)
            else:  # dead, or after Ctrl-C still at a job whose reply nobody must read
                _stop(worker)
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        if worker.returncode == -signal.SIGPROF:
            return {"error": f"it ran for more than {_MOST_SECONDS:g} seconds"}
        return {"error": f"the process that ran it ended with status {worker.returncode}"}

    def _take_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        # -P, or the modules beside the program would hide those of the standard library.
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:  # which closes the pipes, and waits
        worker.kill()


def _stop_all(workers: list[subprocess.Popen[bytes]]) -> None:
    while workers:
        _stop(workers.pop())
