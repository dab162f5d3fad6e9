"""Puts a `Placement` into Serve's router."""

import asyncio
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from lorakit.replicas.affinity import ANYWHERE, Placement, RoutingKey

# Serve says nothing of a request that is cancelled between the choice and the sending.
_SENDING_SECONDS = 10


class AffinityRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, **options: Any) -> None:
        self._placement = Placement()
        self._unsent: dict[str, asyncio.TimerHandle] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        """In ranks. Serve goes on to the second if the chosen replica is full or does not answer."""
        pending_request.routing_context.should_backoff = True
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        request, key = _identify(pending_request)
        self._finish(request)
        chosen = self._placement.choose(key, list(replicas))
        # It counts from now, or a burst would see an idle replica throughout.
        self._placement.start(request, key, chosen, list(replicas))
        loop = asyncio.get_running_loop()
        self._unsent[request] = loop.call_later(_SENDING_SECONDS, self._finish, request)
        return [[replicas.pop(chosen)], list(replicas.values())]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        request, key = _identify(pending_request)
        if timer := self._unsent.pop(request, None):
            timer.cancel()
            if self._placement.replica_of(request) != replica_id.unique_id:
                replicas = [each.unique_id for each in self.curr_replicas]
                self._placement.start(request, key, replica_id.unique_id, replicas)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._finish(internal_request_id)

    def _finish(self, request: str) -> None:
        self._placement.finish(request)
        if timer := self._unsent.pop(request, None):
            timer.cancel()


def _identify(request: PendingRequest) -> tuple[str, RoutingKey]:
    return request.metadata.internal_request_id, request.kwargs.get("routing_key") or ANYWHERE
