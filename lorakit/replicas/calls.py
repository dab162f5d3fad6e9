"""Calls from the gateway to replicas, which may be behind its log of changes, or die."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from lorakit.base.errors import GenerationError, LorakitError, log
from lorakit.replicas.affinity import RoutingKey
from lorakit.replicas.changes import Behind, ChangeLog, ChangeSet

# Few, since the request may be what kills them.
_MOST_ATTEMPTS = 3
# Long enough for a replica to restart, or to download an adapter.
_LONGEST_WAIT_SECONDS = 300
_ASK_AGAIN_SECONDS = 0.5


class Replicas:
    def __init__(self, handle: DeploymentHandle) -> None:
        self.change_log = ChangeLog()
        self.retries = 0
        self.open_streams = 0
        self.streams = handle.options(method_name="run", stream=True)
        self._handle = handle

    async def ask_one(
        self,
        method: str,
        *arguments: Any,
        routing_key: RoutingKey | None = None,
        seconds: float | None = _LONGEST_WAIT_SECONDS,
    ) -> Any:
        async def attempt(changes: ChangeSet) -> Any:
            response = self._handle.call.remote(changes, method, *arguments, routing_key=routing_key)
            try:
                return await response
            except asyncio.CancelledError:
                response.cancel()
                raise

        async with time_limit(seconds):
            return await self.until_answered(attempt)

    async def ask_any(self, method: str) -> Any:
        """Asks more while none has answered, since a frozen replica holds its calls until Ray has noticed."""
        asked: list[asyncio.Task[Any]] = []
        try:
            while True:
                asked.append(asyncio.create_task(self.ask_one(method)))
                done, _ = await asyncio.wait(asked, timeout=_ASK_AGAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if done:
                    return done.pop().result()
        finally:
            for each in asked:
                each.cancel()

    async def ask_all(self, method: str, *arguments: Any, seconds: float = _LONGEST_WAIT_SECONDS) -> list[Any]:
        """The answers of the replicas that are alive, errors among them."""
        async with time_limit(seconds):
            try:
                answers = await self._handle.broadcast(method, *arguments).results_async(return_exceptions=True)
            except DeploymentUnavailableError:
                return []
        return [answer for answer in answers if not isinstance(answer, RayActorError)]

    async def until_answered(self, attempt: Callable[[ChangeSet], Awaitable[Any]]) -> Any:
        since = None
        deaths = 0
        while True:
            try:
                answer = await attempt(self.change_log.since(since))
            except RayActorError:
                deaths += 1
                if deaths == _MOST_ATTEMPTS:
                    raise GenerationError(f"{deaths} replicas stopped while they had this request.") from None
                log.warning("A replica stopped before it answered, so the request goes to another.")
                self.retries += 1
                continue
            if not isinstance(answer, Behind):
                return unwrap(answer)
            since = answer.revision


def unwrap(answer: Any) -> Any:
    if isinstance(answer, LorakitError):
        raise answer
    return answer


@asynccontextmanager
async def time_limit(seconds: float | None = _LONGEST_WAIT_SECONDS) -> AsyncIterator[None]:
    """Serve itself would wait for a replica for ever."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        message = f"The replicas have not answered in {seconds:g} seconds. Ray's log says why."
        raise HTTPException(503, message) from None
    except DeploymentUnavailableError:
        raise HTTPException(503, "No replica could start. Ray's log says why.") from None
