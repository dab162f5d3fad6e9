"""The `Service` of a deployment of replicas."""

import asyncio
import weakref
from collections.abc import Coroutine
from contextvars import Context
from itertools import chain
from typing import Any, Self

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from lorakit.base.errors import AdapterError, ClosedError, first_line, log
from lorakit.base.events import TaskName
from lorakit.replicas.affinity import RoutingKey, routing_key_of
from lorakit.replicas.calls import Replicas, time_limit
from lorakit.replicas.changes import Change, ChangeSet
from lorakit.replicas.run import ReplicaRun
from lorakit.server.service.protocol import Description, Job, Json, ModelChoice
from lorakit.server.service.tokens import TokenSpans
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
        """A gateway that has been restarted takes the log back from the replica that has most of it."""
        replicas = Replicas(handle)
        description = await handle.call.remote(ChangeSet(0), "describe")  # waits as long as the model takes to load
        answers = await replicas.ask_all("call", ChangeSet(0), "history")
        copies = [answer for answer in answers if isinstance(answer, ChangeSet)]
        longest = max(copies, key=_revision_of, default=ChangeSet(0))
        if not longest.changes:
            longest = await replicas.ask_one("starting_adapters")
        replicas.change_log.merge(longest)
        await replicas.ask_all("call", replicas.change_log.since(0), "describe")
        return cls(replicas, description)

    async def describe(self) -> Description:
        return self._description

    async def submit(self, job: Job) -> ReplicaRun:
        if self._has_given_up:
            raise ClosedError
        run = ReplicaRun(self._replicas, job, routing_key_of(job, self._description.model))
        self._runs.add(run)
        try:
            await run.accepted()
        except BaseException:
            run.close()
            raise
        return run

    async def count_tokens(self, job: Job) -> int:
        tokens: int = await self._replicas.ask_one("count_tokens", job, routing_key=self._key_for(job.model))
        return tokens

    async def tokenize(self, text: str, model: ModelChoice) -> TokenSpans:
        key = self._key_for(model)
        tokens: TokenSpans = await self._replicas.ask_one("tokenize", text, model, routing_key=key)
        return tokens

    async def adapter_tasks(self) -> dict[str, TaskName | None]:
        tasks: dict[str, TaskName | None] = await self._replicas.ask_one("adapter_tasks")
        return tasks

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await _to_the_end(self._change("lead_load", name, source, replace))

    async def unload(self, name: str) -> None:
        await _to_the_end(self._change("lead_unload", name))

    async def problem(self) -> str | None:
        async with time_limit(_MONITORING_SECONDS):
            problem: str | None = await self._replicas.ask_any("problem")
            if problem is None:
                return None
            # Ray replaces a replica that is unwell, and meanwhile the others make progress.
            problems = await self._replicas.ask_all("call", ChangeSet(0), "problem")
            return None if None in problems else problem

    async def metrics(self) -> list[Metric]:
        answers = await self._lists_from_all("metrics")
        merged: dict[str, Metric] = {}
        for metric in chain.from_iterable(answers):
            if merged.setdefault(metric.name, metric) is not metric:
                merged[metric.name].samples += metric.samples
        return [
            *merged.values(),
            GaugeMetricFamily("lorakit_replicas", "Replicas that answered.", len(answers)),
            CounterMetricFamily("lorakit_retries", "Calls sent again after a replica stopped.", self._replicas.retries),
        ]

    async def events(self, limit: int) -> list[Json]:
        events = chain.from_iterable(await self._lists_from_all("events", limit))
        return sorted(events, key=lambda event: event["time"])[-limit:]

    async def explain(self, request_id: str) -> str:
        answers = await self._replicas.ask_all("call", ChangeSet(0), "explain", request_id, seconds=_MONITORING_SECONDS)
        found = [answer for answer in answers if isinstance(answer, str)]
        if len(found) != 1:
            raise TraceError(f"No single replica knows the request {request_id!r}.")
        return found[0]

    def give_up(self) -> None:
        self._has_given_up = True
        for run in list(self._runs):
            run.give_up()

    async def _change(self, method: str, name: str, *arguments: Any) -> None:
        """One replica checks the change by making it. Once it is recorded, no later call can run without it."""
        async with self._changing:
            change_log = self._replicas.change_log
            key = self._key_for(name)
            change: Change = await self._replicas.ask_one(method, name, *arguments, routing_key=key, seconds=None)
            before = change_log.revision
            change_log.add(change)
            try:
                answers = await self._replicas.ask_all("call", change_log.since(before), "apply", name)
            except HTTPException as late:
                answers = [late]
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        refusals = [error for error in errors if isinstance(error, AdapterError)]
        if refusals:
            raise AdapterError(
                f"{name!r} is loaded, but {len(refusals)} of the {len(answers)} replicas cannot read it, "
                "and will refuse its requests until they can. ",
                refusals[0],
            )
        for error in errors:
            log.warning("A replica could not change %r yet, and will try again on use: %s.", name, first_line(error))

    def _key_for(self, model: ModelChoice) -> RoutingKey:
        return routing_key_of(Job(prompts=[], model=model, settings={}), self._description.model)

    async def _lists_from_all(self, method: str, *arguments: Any) -> list[list[Any]]:
        answers = await self._replicas.ask_all(method, *arguments, seconds=_MONITORING_SECONDS)
        return [answer for answer in answers if isinstance(answer, list)]


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Even if the client hangs up or is told 503, since a change that was cut short would reach only one replica."""
    async with time_limit():
        # Serve would cancel the calls that it finds in the request's context.
        await asyncio.shield(asyncio.create_task(work, context=Context()))


def _revision_of(history: ChangeSet) -> int:
    return history.changes[-1].revision if history.changes else 0
