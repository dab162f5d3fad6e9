"""The latency that replicas add to one engine's."""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx2
import psutil
from harness.measuring import differences, interleaved, report
from harness.servers import Server, serving

NEW_TOKENS, REPEATS = 32, 5


def latency(model: str, pairs: int) -> None:
    """One client, on one engine and on two replicas. Every engine has one thread, so that only the path differs."""
    command = [sys.executable, "-c", "from lorakit.cli.main import main; main()", "serve", "--model", model]
    command += ["--threads", "1", "--speculative", "off", "--device", "cpu"]
    with (
        tempfile.TemporaryDirectory() as one_log,
        tempfile.TemporaryDirectory() as two_log,
        serving(command, Path(one_log), {}) as single,
        serving([*command, "--replicas", "2"], Path(two_log), {}) as replicated,
        httpx2.Client(trust_env=False, timeout=60) as http,
    ):

        def milliseconds(server: Server, new_tokens: int, pair: int) -> float:
            body = {"prompt": "Hi", "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
            times = []
            for _ in range(REPEATS):
                started = time.perf_counter()
                if "finish_reason" not in (reply := http.post(f"{server.url}/v1/completions", json=body)).text:
                    raise SystemExit(reply.text)
                times.append(1000 * (time.perf_counter() - started))
            return statistics.median(times)

        for new_tokens in (1, NEW_TOKENS):
            sides = [partial(milliseconds, server, new_tokens) for server in (single, replicated)]
            interleaved(*sides, 1)  # warms both up
            before = cpu_seconds(replicated)
            alone, on_ray = interleaved(*sides, pairs)
            gateway = 1000 * (cpu_seconds(replicated) - before) / (pairs * REPEATS)
            report(f"a stream of {new_tokens}, one engine", alone, "ms")
            report(f"a stream of {new_tokens}, replicas", on_ray, "ms")
            report(f"a stream of {new_tokens}, added", differences(on_ray, alone), "ms")
            report(f"a stream of {new_tokens}, the gateway's CPU", [gateway], "ms")


def cpu_seconds(server: Server) -> float:
    return sum(psutil.Process(server.process_id).cpu_times()[:2])
