"""Replicas: hit rates against random routing, or the latency that they add. Run it with `make bench-ray`."""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import httpx2
import psutil
from measuring import differences, interleaved, report
from servers import Server, serving
from workloads import zipf

from lorakit.config import DEFAULT_MODEL
from lorakit.replicas.cluster import deployed
from lorakit.replicas.plan import Plan
from lorakit.server.service import Job, Service

ADAPTERS, RESIDENT, DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS = 64, 20, 2, 256, 16
POOL_TOKENS, CLIENTS = 12_288, 8
NEW_TOKENS, REPEATS = 32, 5


def hits(replicas: int, requests: int) -> None:
    """On a tiny model, since the model has no say in them. Together the replicas can hold everything. One cannot."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    from lorakit import Engine

    with tempfile.TemporaryDirectory() as scratch:
        model, folder = tiny.make_model(Path(scratch, "model")), Path(scratch, "adapters")
        for number in range(ADAPTERS):
            tiny.make_adapter(model, folder / str(number), seed=number)
        with Engine(model, device="cpu", adapters={"one": folder / "0"}) as engine:
            memory = RESIDENT * engine.stats()["adapter_bytes"]
        options = {"adapter_dir": folder, "adapter_memory": memory, "kv_cache_tokens": POOL_TOKENS, "device": "cpu"}
        with deployed(Plan.parse({"replicas": replicas, "model": str(model), **options})) as service:
            for name, skew in (("uniform", 0.0), ("Zipf", 1.0)):
                jobs = partial(make_jobs, 2 * requests, skew, tiny.tokens)
                with mock.patch("lorakit.replicas.service.route_of", return_value=None):
                    asyncio.run(count_hits(f"{name}, random", service, jobs(f"{name}, random")))
                asyncio.run(count_hits(f"{name}, affinity", service, jobs(f"{name}, affinity")))


def make_jobs(count: int, skew: float, tokens: Callable[[int, int], list[int]], salt: str) -> list[Job]:
    chance = random.Random(0)
    adapters = zipf(chance, ADAPTERS, skew, count)
    settings = {"max_tokens": 8, "ignore_eos": True, "cache_salt": salt}
    documents = [tokens(DOCUMENT_TOKENS, adapter * DOCUMENTS + chance.randrange(DOCUMENTS)) for adapter in adapters]
    return [
        Job(prompts=[document + tokens(QUESTION_TOKENS, 10**6 + number)], model=str(adapter), settings=settings)
        for number, (adapter, document) in enumerate(zip(adapters, documents, strict=True))
    ]


async def count_hits(label: str, service: Service, jobs: list[Job]) -> None:
    """The first half warms the caches."""
    warming, measured = jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]
    await send_all(service, warming)
    before = await totals(service)
    await send_all(service, measured)
    after = await totals(service)
    loads, cached, answers = (
        [value - before.get(key, 0) for key, value in after.items() if key[0] == f"lorakit_{name}"]
        for name in ("adapter_load_seconds_count", "cached_tokens_total", "answer_seconds_count")
    )
    print(
        f"{label:20} adapter hits {1 - sum(loads) / len(measured):4.0%}   "
        f"prefix hits {sum(cached) / (DOCUMENT_TOKENS * len(measured)):4.0%}   "
        f"busiest replica {max(answers) / len(measured):4.0%}",
        flush=True,
    )


async def send_all(service: Service, jobs: list[Job]) -> None:
    remaining = iter(jobs)

    async def client() -> None:
        for job in remaining:
            async for _ in await service.submit(job):
                pass

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def totals(service: Service) -> dict[tuple[str, str], float]:
    return {(each.name, str(each.labels)): each.value for metric in await service.metrics() for each in metric.samples}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["hits", "latency"])
    parser.add_argument("--replicas", type=int, default=4, help="for hits")
    parser.add_argument("--requests", type=int, default=500, help="for hits")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for latency. It must have been downloaded")
    parser.add_argument("--pairs", type=int, default=6, help="for latency")
    arguments = parser.parse_args()
    is_isolated = [name for name, card in psutil.net_if_stats().items() if card.isup] == ["lo"]
    if not is_isolated or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise SystemExit("Ray reaches outward at start, so only `make bench-ray` may run this.")
    if arguments.what == "hits":
        hits(arguments.replicas, arguments.requests)
    else:
        latency(arguments.model, arguments.pairs)


if __name__ == "__main__":
    main()
