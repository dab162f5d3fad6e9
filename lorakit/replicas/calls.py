"""Calls from the gateway to replicas, which may be behind the record, or die."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from lorakit.base.errors import GenerationError, LorakitError, log
from lorakit.replicas.affinity import Route
from lorakit.replicas.changes import Behind, Record, Update

# Few, since the request may be what kills them.
_MOST_ATTEMPTS = 3
# Long enough for a replica to restart, or to download an adapter.
_PATIENCE_SECONDS = 300
_ASK_AGAIN_SECONDS = 0.5


class Replicas:
    def __init__(self, handle: DeploymentHandle) -> None:
        self.record = Record()
        self.retries = 0
        self.open_streams = 0
        self.streams = handle.options(method_name="run", stream=True)
        self._handle = handle

    async def ask_one(
        self, method: str, *arguments: Any, route: Route | None = None, seconds: float | None = _PATIENCE_SECONDS
    ) -> Any:
        async def attempt(update: Update) -> Any:
            response = self._handle.call.remote(update, method, *arguments, route=route)
            try:
                return await response
            except asyncio.CancelledError:
                response.cancel()
                raise

        async with patiently(seconds):
            return await self.until_answered(attempt)

    async def ask_any(self, method: str) -> Any:
        """Asks more while none has answered, since a frozen replica holds its calls until Ray has noticed."""
        asked: list[asyncio.Task[Any]] = []
        try:
            while not (answered := [each for each in asked if each.done()]):
                asked.append(asyncio.create_task(self.ask_one(method)))
                await asyncio.wait(asked, timeout=_ASK_AGAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            return answered[0].result()
        finally:
            for each in asked:
                each.cancel()

    async def ask_all(self, method: str, *arguments: Any, seconds: float = _PATIENCE_SECONDS) -> list[Any]:
        """The answers of the replicas that are alive, errors among them."""
        async with patiently(seconds):
            try:
                answers = await self._handle.broadcast(method, *arguments).results_async(return_exceptions=True)
            except DeploymentUnavailableError:
                return []
        return [answer for answer in answers if not isinstance(answer, RayActorError)]

    async def until_answered(self, attempt: Callable[[Update], Awaitable[Any]]) -> Any:
        since, deaths = None, 0
        while True:
            try:
                answer = await attempt(self.record.update(since))
            except RayActorError:
                if (deaths := deaths + 1) == _MOST_ATTEMPTS:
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
async def patiently(seconds: float | None = _PATIENCE_SECONDS) -> AsyncIterator[None]:
    """Serve itself would wait for a replica for ever."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise HTTPException(
            503, f"The replicas have not answered in {seconds:g} seconds. Ray's log says why."
        ) from None
    except DeploymentUnavailableError:
        raise HTTPException(503, "No replica could start. Ray's log says why.") from None
