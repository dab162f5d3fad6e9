"""Sends a workload to a target, and times each request."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from lorakit.base.errors import LorakitError
from lorakit.cli.bench.workload import Call


@dataclass(frozen=True)
class Usage:
    """None for what a server does not tell."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    new_tokens: int | None = None


class Target(Protocol):
    url: str | None
    model: str
    named_adapters: list[str]  # those that the flags name

    async def send(self, call: Call, on_tokens: Callable[[], None]) -> Usage:
        """Calls `on_tokens` as each piece of the answer arrives. Raises a LorakitError if it fails."""

    async def aclose(self) -> None: ...


@dataclass
class Sample:
    """Times are those of `time.perf_counter`."""

    adapter: str
    started: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    usage: Usage = Usage()
    error: str | None = None


async def warm_up(target: Target, adapters: list[str]) -> None:
    """So that a wrong name or address ends the run at once, and loading is not timed."""
    for adapter in adapters:
        await target.send(Call(adapter, "Hello", 1), lambda: None)


async def apply_load(target: Target, calls: list[Call], concurrency: int, record: Callable[[Sample], None]) -> None:
    free_clients = asyncio.Semaphore(concurrency)
    start = time.perf_counter()

    async def send(call: Call, started: float) -> None:
        sample = Sample(call.adapter, started)
        try:
            sample.usage = await target.send(call, lambda: sample.arrivals.append(time.perf_counter()))
        except LorakitError as error:
            sample.error = str(error)
        sample.ended = time.perf_counter()
        free_clients.release()
        record(sample)

    async with asyncio.TaskGroup() as tasks:
        for call in calls:
            if call.due is not None:
                await asyncio.sleep(start + call.due - time.perf_counter())
            await free_clients.acquire()
            # From when it was due, or a target that falls behind would hide the wait that it causes.
            started = time.perf_counter() if call.due is None else start + call.due
            tasks.create_task(send(call, started))
