"""Runs work whose cost a stranger decides in other processes, under limits of time and memory.

Only a process can be stopped in the middle of one operation, or run out of memory alone.
"""

import json
import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import IO, Any

from lorakit.base.errors import RequestError, first_line

_MOST_SECONDS = 2.0
_MOST_MEMORY = 512 * 2**20
_MOST_WORKERS = 4
_TOO_MUCH_MEMORY = f"it needs more than {_MOST_MEMORY >> 20} MiB of memory"

_Worker = subprocess.Popen[bytes]
_Reply = dict[str, Any]  # with a "result" or an "error"


class WorkerStoppedError(RequestError):
    """The worker's process ended before it answered, as opposed to the function raising an error."""


class Sandbox:
    """Workers start on first use, and end when this is collected."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._free_workers = threading.Semaphore(_MOST_WORKERS)
        weakref.finalize(self, _stop_all, self._idle)

    def run(self, function: str, *arguments: object) -> Any:
        """Call "module:function", whose result must be JSON. If it fails, a RequestError says how."""
        with self._free_workers:
            reply = self._exchange((function, arguments, _MOST_SECONDS))
        if "error" in reply:
            raise RequestError(reply["error"])
        return reply["result"]

    def _exchange(self, job: object) -> _Reply:
        """The job is pickled, which copies no long text. The reply is not, since a worker is not trusted."""
        worker = self._take_worker()
        assert worker.stdin
        assert worker.stdout
        reply = None
        try:
            with suppress(BrokenPipeError):
                pickle.dump(job, worker.stdin)
                worker.stdin.flush()
                reply = _read_reply(worker.stdout)
        finally:
            if reply is None:  # dead, or after Ctrl-C still at a job whose reply nobody must read
                _stop(worker)
            else:
                self._idle.append(worker)
        if reply is None:
            raise WorkerStoppedError(_explain_exit(worker.returncode))
        return reply

    def _take_worker(self) -> _Worker:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return _start_worker()
            if worker.poll() is None:
                return worker
            _stop(worker)


def _write_reply(reply: _Reply, pipe: IO[bytes]) -> None:
    """A line of JSON. A text follows that line as it is, since escapes could make it six times as long."""
    text = b""
    if isinstance(reply.get("result"), str):
        text = reply["result"].encode(errors="surrogatepass")
        reply = {"text_bytes": len(text)}
    pipe.write(json.dumps(reply).encode() + b"\n")
    pipe.write(text)
    pipe.flush()


def _read_reply(pipe: IO[bytes]) -> _Reply | None:
    """None if the worker ended first."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        return None
    reply: _Reply = json.loads(line)
    if "text_bytes" not in reply:
        return reply
    text = pipe.read(reply["text_bytes"])
    if len(text) < reply["text_bytes"]:
        return None
    return {"result": text.decode(errors="surrogatepass")}


def _explain_exit(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it runs for more than {_MOST_SECONDS:g} seconds"
    if status == -signal.SIGABRT:  # as Rust does when an allocation fails
        return _TOO_MUCH_MEMORY
    return f"its process ended with status {status}"


def _start_worker() -> _Worker:
    import_path = os.pathsep.join(str(entry) for entry in sys.path if entry)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": import_path, "RUST_BACKTRACE": "0"},
        start_new_session=True,  # so that Ctrl-C does not reach it
    )


def _stop(worker: _Worker) -> None:
    with suppress(BrokenPipeError), worker:  # which closes the pipes, and waits
        worker.kill()


def _stop_all(workers: list[_Worker]) -> None:
    while workers:
        _stop(workers.pop())


def _work() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # macOS has no such limit, and a container's may be lower already.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    while True:  # until the pipe is closed, which raises EOFError
        reply = _answer(*pickle.load(sys.stdin.buffer))
        _write_reply(reply, sys.stdout.buffer)


def _answer(name: str, arguments: tuple[Any, ...], seconds: float) -> _Reply:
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
