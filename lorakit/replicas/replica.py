"""What Serve runs as each replica. An error that a user can act on is returned, since Ray would wrap and log it."""

from collections.abc import AsyncIterator
from contextlib import closing, suppress
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayError
from ray.util.queue import Queue

from lorakit.base.errors import GenerationError, LorakitError
from lorakit.base.options import EngineOptions
from lorakit.replicas.affinity import RoutingKey
from lorakit.replicas.bundles import in_bundles
from lorakit.replicas.changes import ChangeSet
from lorakit.replicas.loopback import keep_replica_on_loopback
from lorakit.replicas.plan import Plan
from lorakit.server.service.protocol import Job


class Replica:
    def __init__(self, plan: Plan, start_errors: Queue | None) -> None:
        # Here, so that the gateway can name this class without importing the engine.
        from lorakit.engine.assembly import assemble
        from lorakit.replicas.follower import Follower

        if plan.stays_on_loopback:
            keep_replica_on_loopback()
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        options = EngineOptions.parse({"threads": max(1, int(cpus))} | plan.engine)
        self._name: str = serve.get_replica_context().replica_id.unique_id
        try:
            self._core = assemble(plan.model, options)  # the service holds it only weakly
            self._service = Follower(self._core, plan.server, options.watch)
        except LorakitError as error:
            if start_errors is not None:
                with suppress(RayError):  # the queue is gone once the first replicas are up
                    start_errors.put(error)
            raise

    async def call(
        self, changes: ChangeSet, method: str, *arguments: Any, routing_key: RoutingKey | None = None
    ) -> Any:
        """A method of the service. `routing_key` is for the router."""
        try:
            if behind := await self._service.follow(changes):
                return behind
            return await getattr(self._service, method)(*arguments)
        except LorakitError as error:
            return error

    async def run(
        self, changes: ChangeSet, job: Job, pause: float, routing_key: RoutingKey | None
    ) -> AsyncIterator[Any]:
        """Yields the ids, the model's name and the prompts' lengths, and then lists of pieces."""
        try:
            if behind := await self._service.follow(changes):
                yield behind
                return
            with closing(await self._service.submit(job)) as run:
                yield run.ids, run.model, run.prompt_lengths
                if job.streaming:
                    async for pieces in in_bundles(run, pause):
                        yield pieces
                else:  # all at once, so that the job can be retried until its very end
                    yield [piece async for piece in run]
        except LorakitError as error:
            yield error

    async def metrics(self) -> list[Metric]:
        metrics = await self._service.metrics()
        label = {"replica": self._name}
        for metric in metrics:
            metric.samples = [sample._replace(labels=sample.labels | label) for sample in metric.samples]
        return metrics

    async def events(self, limit: int) -> list[dict[str, Any]]:
        return [event | {"replica": self._name} for event in await self._service.events(limit)]

    async def check_health(self) -> None:
        if problem := await self._service.problem():
            raise GenerationError(problem)
