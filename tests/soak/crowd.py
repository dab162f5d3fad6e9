"""Many clients at once against a server on loopback, with an admin who swaps its adapters meanwhile."""

import asyncio
import random
from collections import Counter
from itertools import cycle

import httpx2
from soak import traffic


class Crowd:
    def __init__(self, port, process, fixed_names, swapped):
        self.answers, self.counts, self.resident_mebibytes = [], Counter(), []
        self._port, self._process, self._swapped = port, process, swapped
        self._names = [None, *fixed_names, *(adapter.name for adapter in swapped)]
        self._swaps_due = asyncio.Queue()

    async def run(self, clients, requests):
        numbers = iter(range(requests))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._administer())
            # Versions must outlast most requests, or any version would pass for any answer.
            await asyncio.wait([tasks.create_task(self._use(numbers, swap_every=clients // 2)) for _ in range(clients)])
            self._swaps_due.put_nowait(False)

    def _connect(self):
        # Reusing a connection just as the server closes it for being idle would fail through no fault of the server's.
        limits = httpx2.Limits(keepalive_expiry=1)
        url = f"http://127.0.0.1:{self._port}"
        return httpx2.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=100, limits=limits)

    async def _use(self, numbers, swap_every):
        async with self._connect() as client:
            for number in numbers:
                if number % swap_every == 0:
                    self._swaps_due.put_nowait(True)
                    self.resident_mebibytes.append(self._process.memory_info().rss / 2**20)
                self.counts.update([await self._send(client, random.Random(number))])

    async def _send(self, client, generator):
        kind = generator.choices(["valid", "invalid", "hung up"], [8, 1, 1])[0]
        if kind == "invalid":
            await traffic.send_invalid(client, generator)
        elif kind == "hung up":
            await traffic.hang_up(self._port, generator, generator.choice(self._names))
        else:
            case = traffic.make_case(generator, self._names)
            while not (answer := await traffic.ask(client, case)):
                self.counts["turned away"] += 1
            self.answers.append(answer)
        return kind

    async def _administer(self):
        # An odd number of adapters, so that each gets good and damaged files in turn.
        turns = zip(cycle(self._swapped), cycle([True, False]))
        async with self._connect() as client:
            while await self._swaps_due.get():
                adapter, is_good = next(turns)
                await (adapter.swap if is_good else adapter.swap_in_damaged)(client)
