"""Adapter and prefix hit rates of replicas, against random routing."""

import asyncio
import random
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

from harness.workloads import zipf

from lorakit.replicas.cluster import deployed
from lorakit.replicas.plan import Plan
from lorakit.server.service.protocol import Job, Service

ADAPTERS, RESIDENT, DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS = 64, 20, 2, 256, 16
POOL_TOKENS, CLIENTS = 12_288, 8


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
                with mock.patch("lorakit.replicas.service.routing_key_of", return_value=None):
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
