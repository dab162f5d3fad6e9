"""The `Service` of a deployment of replicas."""

import asyncio
import weakref
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, Self

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from lorakit.base.errors import AdapterError, ClosedError, first_line, log
from lorakit.replicas.affinity import Route, route_of
from lorakit.replicas.calls import Replicas, patiently
from lorakit.replicas.changes import Change, Update
from lorakit.replicas.run import ReplicaRun
from lorakit.server.service.protocol import Description, Job, Json, ModelChoice
from lorakit.tracing.header import TraceError

_MONITORING_SECONDS = 10


class ReplicaService:
    def __init__(self, replicas: Replicas, description: Description) -> None:
        self._replicas = replicas
        self._description = description
        self._runs: weakref.WeakSet[ReplicaRun] = weakref.WeakSet()
        self._changing = asyncio.Lock()
        self._has_given_up = False

    @classmethod
    async def connect(cls, handle: DeploymentHandle) -> Self:
        """A gateway that has been restarted takes the record back from the replica that has most of it."""
        replicas = Replicas(handle)
        description = await handle.call.remote(Update(0), "describe")  # waits as long as the model takes to load
        copies = [each for each in await replicas.ask_all("call", Update(0), "history") if isinstance(each, Update)]
        longest = max(copies, key=_revision_of, default=Update(0))
        replicas.record.merge(longest if longest.changes else await replicas.ask_one("beginning"))
        await replicas.ask_all("call", replicas.record.update(since=0), "describe")
        return cls(replicas, description)

    async def describe(self) -> Description:
        return self._description

    async def submit(self, job: Job) -> ReplicaRun:
        if self._has_given_up:
            raise ClosedError
        run = ReplicaRun(self._replicas, job, route_of(job, self._description.model))
        self._runs.add(run)
        try:
            await run.accepted()
        except BaseException:
            run.close()
            raise
        return run

    async def tokenize(self, text: str, model: ModelChoice) -> list[tuple[int, int, int]]:
        route = self._route_to(model)
        tokens: list[tuple[int, int, int]] = await self._replicas.ask_one("tokenize", text, model, route=route)
        return tokens

    async def adapters(self) -> list[str]:
        names: list[str] = await self._replicas.ask_one("adapters")
        return names

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await _to_the_end(self._change("lead_load", name, source, replace))

    async def unload(self, name: str) -> None:
        await _to_the_end(self._change("lead_unload", name))

    async def problem(self) -> str | None:
        async with patiently(_MONITORING_SECONDS):
            problem: str | None = await self._replicas.ask_any("problem")
            # Ray replaces a replica that is unwell, and meanwhile the others make progress.
            return None if problem and None in await self._replicas.ask_all("call", Update(0), "problem") else problem

    async def metrics(self) -> list[Metric]:
        answers = await self._lists_from_all("metrics")
        merged: dict[str, Metric] = {}
        for metric in (metric for answer in answers for metric in answer):
            if merged.setdefault(metric.name, metric) is not metric:
                merged[metric.name].samples += metric.samples
        return [
            *merged.values(),
            GaugeMetricFamily("lorakit_replicas", "Replicas that answered.", len(answers)),
            CounterMetricFamily("lorakit_retries", "Calls sent again after a replica stopped.", self._replicas.retries),
        ]

    async def events(self, limit: int) -> list[Json]:
        events = [event for answer in await self._lists_from_all("events", limit) for event in answer]
        return sorted(events, key=lambda event: event["time"])[-limit:]

    async def explain(self, request_id: str) -> str:
        answers = await self._replicas.ask_all("call", Update(0), "explain", request_id, seconds=_MONITORING_SECONDS)
        if len(found := [answer for answer in answers if isinstance(answer, str)]) != 1:
            raise TraceError(f"No single replica knows the request {request_id!r}.")
        return found[0]

    def give_up(self) -> None:
        self._has_given_up = True
        for run in list(self._runs):
            run.give_up()

    async def _change(self, method: str, name: str, *arguments: Any) -> None:
        """One replica checks the change by making it. Once it is recorded, no later call can run without it."""
        async with self._changing:
            record, route = self._replicas.record, self._route_to(name)
            change: Change = await self._replicas.ask_one(method, name, *arguments, route=route, seconds=None)
            before = record.revision
            record.add(change)
            try:
                answers = await self._replicas.ask_all("call", record.update(before), "apply", name)
            except HTTPException as late:
                answers = [late]
        if refusals := [answer for answer in answers if isinstance(answer, AdapterError)]:
            raise AdapterError(
                f"{name!r} is loaded, but {len(refusals)} of the {len(answers)} replicas cannot read it, "
                f"and will refuse its requests until they can. {refusals[0]}"
            )
        for error in (answer for answer in answers if isinstance(answer, Exception)):
            log.warning("A replica could not change %r yet, and will try again on use: %s.", name, first_line(error))

    def _route_to(self, model: ModelChoice) -> Route:
        return route_of(Job(prompts=[], model=model, settings={}), self._description.model)

    async def _lists_from_all(self, method: str, *arguments: Any) -> list[list[Any]]:
        answers = await self._replicas.ask_all(method, *arguments, seconds=_MONITORING_SECONDS)
        return [answer for answer in answers if isinstance(answer, list)]


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Even if the client hangs up or is told 503, since a change that was cut short would reach only one replica."""
    async with patiently():
        # Serve would cancel the calls that it finds in the request's context.
        await asyncio.shield(asyncio.create_task(work, context=Context()))


def _revision_of(history: Update) -> int:
    return history.changes[-1].revision if history.changes else 0
