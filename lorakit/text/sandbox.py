"""Runs work whose cost a stranger decides in other processes, under limits of time and memory.

Only a process can be stopped in the middle of one operation, or run out of memory alone.
"""

import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from lorakit.base.errors import RequestError, first_line

_MOST_SECONDS = 2.0
_MOST_MEMORY = 512 * 2**20
_MOST_WORKERS = 4
_TOO_MUCH_MEMORY = f"it needs more than {_MOST_MEMORY >> 20} MiB of memory"


class Sandbox:
    """Workers start on first use, and end when this is collected."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._places = threading.Semaphore(_MOST_WORKERS)
        weakref.finalize(self, _stop_all, self._idle)

    def run(self, function: str, *arguments: object) -> Any:
        """Call "module:function", with arguments and a result that are JSON. If it fails, a RequestError says how."""
        with self._places:
            reply = self._ask(json.dumps([function, arguments, _MOST_SECONDS]).encode() + b"\n")
        if "error" in reply:
            raise RequestError(reply["error"])
        return reply["result"]

    def _ask(self, job: bytes) -> dict[str, Any]:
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
        # Rust aborts when an allocation fails.
        causes = {
            -signal.SIGPROF: f"it runs for more than {_MOST_SECONDS:g} seconds",
            -signal.SIGABRT: _TOO_MUCH_MEMORY,
        }
        return {"error": causes.get(worker.returncode, f"its process ended with status {worker.returncode}")}

    def _take_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # so that Ctrl-C does not reach it
        )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:  # which closes the pipes, and waits
        worker.kill()


def _stop_all(workers: list[subprocess.Popen[bytes]]) -> None:
    while workers:
        _stop(workers.pop())


def _work() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit, and a container's may be lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(*json.loads(line))), flush=True)


def _answer(name: str, arguments: list[Any], seconds: float) -> dict[str, Any]:
    try:
        signal.setitimer(signal.ITIMER_PROF, 0)
        function = pkgutil.resolve_name(name)
        # Counts processor time, so a busy machine fails nobody. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        return {"result": function(*arguments)}
    except MemoryError:
        return {"error": _TOO_MUCH_MEMORY}
    except Exception as error:
        return {"error": first_line(error)}


if __name__ == "__main__":
    _work()
