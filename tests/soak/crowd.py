"""Many clients at once against a server on loopback, with an admin who swaps its adapters meanwhile."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager, nullcontext
from itertools import count, cycle, takewhile

import httpx2
from soak import traffic


class Crowd:
    def __init__(self, port, process, subject, swapped):
        self.answers, self.counts, self.resident_mebibytes = [], Counter(), []
        self._port, self._process, self._swapped = port, process, swapped
        self._names = [None, *subject.adapters, *(adapter.name for adapter in swapped)]
        self._task_names = list(subject.task_adapters)
        self._swaps_due = asyncio.Queue()

    async def run(self, clients, requests, goes_on, rest_seconds):
        """It sends more than `requests` for as long as `goes_on` says so."""
        numbers = takewhile(lambda number: number < requests or goes_on(), count())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._administer())
            # Versions must outlast most requests, or any version would pass for any answer.
            users = [self._use(numbers, clients // 2, rest_seconds) for _ in range(clients)]
            await asyncio.wait(map(tasks.create_task, users))
            self._swaps_due.put_nowait(False)

    def _connect(self):
        # Reusing a connection just as the server closes it for being idle would fail through no fault of the server's.
        limits = httpx2.Limits(keepalive_expiry=1)
        url = f"http://127.0.0.1:{self._port}"
        return httpx2.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=100, limits=limits)

    async def _use(self, numbers, swap_every, rest_seconds):
        async with self._connect() as client:
            for number in numbers:
                if number % swap_every == 0:
                    self._swaps_due.put_nowait(True)
                    self.resident_mebibytes.append(self._process.memory_info().rss / 2**20)
                self.counts.update([await self._send(client, random.Random(number))])
                await asyncio.sleep(rest_seconds)

    async def _send(self, client, generator):
        kind = generator.choices(["valid", "invalid", "hung up"], [8, 1, 1])[0]
        if kind == "invalid":
            await traffic.send_invalid(client, generator)
        elif kind == "hung up":
            await traffic.hang_up(self._port, generator, generator.choice(self._names))
        else:
            case = traffic.make_case(generator, self._names, self._task_names)
            while not (answer := await traffic.ask(client, case)):
                self.counts["turned away"] += 1
            self.answers.append(answer)
        return kind

    async def _administer(self):
        # An odd number of adapters, so that each gets good and damaged files in turn.
        turns = zip(cycle(self._swapped), cycle([True, False]))
        pauses = cycle([True, False, False, False, False])
        async with self._connect() as client:
            while await self._swaps_due.get():
                adapter, is_good = next(turns)
                async with _paused(client) if next(pauses) else nullcontext():
                    await (adapter.swap if is_good else adapter.swap_in_damaged)(client)


@asynccontextmanager
async def _paused(client):
    """As a trainer does it around a new version of its adapter."""
    for path in ("/version", "/server_info"):
        (await client.get(path)).raise_for_status()
    (await client.post("/pause")).raise_for_status()
    assert (await client.get("/is_paused")).json() == {"is_paused": True}
    yield
    (await client.post("/resume")).raise_for_status()
