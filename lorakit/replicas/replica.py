"""What Serve runs as each replica. An error that a user can act on is returned, since Ray would wrap and log it."""

from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve

from lorakit.base.errors import GenerationError, LorakitError
from lorakit.base.options import EngineOptions
from lorakit.replicas.affinity import Route
from lorakit.replicas.bundles import in_bundles
from lorakit.replicas.changes import Update
from lorakit.replicas.plan import Plan
from lorakit.server.service.protocol import Job


class Replica:
    def __init__(self, plan: Plan) -> None:
        # Here, so that the gateway can name this class without importing the engine.
        from lorakit.engine.assembly import assemble
        from lorakit.replicas.follower import Follower

        threads = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
        self._name: str = serve.get_replica_context().replica_id.unique_id
        self._core = assemble(plan.model, EngineOptions.parse({"threads": threads} | plan.engine))
        self._service = Follower(self._core, plan.server, plan.engine.get("watch", False))

    async def call(self, update: Update, method: str, *arguments: Any, route: Route | None = None) -> Any:
        """A method of the service. `route` is for the router."""
        try:
            return await self._service.follow(update) or await getattr(self._service, method)(*arguments)
        except LorakitError as error:
            return error

    async def run(self, update: Update, job: Job, pause: float, route: Route | None) -> AsyncIterator[Any]:
        """Yields the ids and the model's name, and then lists of pieces."""
        try:
            if behind := await self._service.follow(update):
                yield behind
                return
            with closing(await self._service.submit(job)) as run:
                yield run.ids, run.model
                if job.streaming:
                    async for pieces in in_bundles(run, pause):
                        yield pieces
                else:  # all at once, so that the job can be retried until its very end
                    yield [piece async for piece in run]
        except LorakitError as error:
            yield error

    async def metrics(self) -> list[Metric]:
        metrics = await self._service.metrics()
        for metric in metrics:
            metric.samples = [each._replace(labels=each.labels | {"replica": self._name}) for each in metric.samples]
        return metrics

    async def events(self, limit: int) -> list[dict[str, Any]]:
        return [event | {"replica": self._name} for event in await self._service.events(limit)]

    async def check_health(self) -> None:
        if problem := await self._service.problem():
            raise GenerationError(problem)
