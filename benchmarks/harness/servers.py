"""Runs an OpenAI-compatible server on loopback, and sends it calls."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.workloads import Call

_PATIENCE_SECONDS = 900
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    process_id: int
    seconds_to_healthy: float
    adapter_fields: Callable[[str], dict]  # how a request's body names an adapter

    def __call__(self, calls: list[Call], clients: int) -> list[str]:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(self._send, calls))

    def post(self, path: str, body: dict) -> dict:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with _WITHOUT_PROXY.open(request, timeout=_PATIENCE_SECONDS) as response:
            return json.load(response)

    def _send(self, call: Call) -> str:
        body = {"prompt": call.prompt, "max_tokens": call.new_tokens, "temperature": 0, "ignore_eos": True}
        reply = self.post("/v1/completions", body | self.adapter_fields(call.adapter))
        if (made := reply["usage"]["completion_tokens"]) != call.new_tokens:
            raise RuntimeError(f"asked for {call.new_tokens} tokens and got {made}")
        return reply["choices"][0]["text"]


@contextmanager
def serving(
    command: list[str],
    log_folder: Path,
    variables: dict[str, str],
    adapter_fields: Callable[[str], dict] = lambda name: {"model": name},
) -> Iterator[Server]:
    port, log = _free_port(), log_folder / f"{Path(command[0]).name}.log"
    url, command = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    started = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables)
    try:
        while not _is_healthy(url):
            if process.poll() is not None or time.perf_counter() - started > _PATIENCE_SECONDS:
                raise RuntimeError(f"the server did not start: see {log}")
            time.sleep(0.02)
        yield Server(url, process.pid, time.perf_counter() - started, adapter_fields)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_healthy(url: str) -> bool:
    try:
        _WITHOUT_PROXY.open(f"{url}/health", timeout=2).close()
    except OSError:
        return False
    return True
