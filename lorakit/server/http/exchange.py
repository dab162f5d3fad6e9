"""One HTTP request from start to end: who sent it, what it holds, and what became of it."""

import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from http import HTTPMethod

from starlette.requests import Request
from starlette.types import Scope

from lorakit.base.errors import RequestError
from lorakit.results import Completion
from lorakit.server.http.access import Caller
from lorakit.server.http.limits import MOST_ANSWERS, Capacity
from lorakit.server.service.protocol import Job, Piece, Run, Service


@dataclass(frozen=True)
class Finished:
    completion: Completion
    queue_seconds: float | None
    time: float


@dataclass
class Exchange:
    seats: Capacity
    memory: Capacity
    caller: Caller = field(default_factory=Caller)
    started: float = field(default_factory=time.time)
    status: int = 499  # until a reply begins. A stream that fails or is cut changes it again
    run: Run | None = None
    finished: list[Finished] = field(default_factory=list)
    # The gate unwinds it however the request ends, so no route has anything to release.
    held: ExitStack = field(default_factory=ExitStack)

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.state.exchange
        return exchange

    @property
    def is_answered(self) -> bool:
        return self.run is not None and len(self.finished) == len(self.run.ids)

    def take_seats(self, answers: int) -> None:
        if answers > MOST_ANSWERS:
            raise RequestError(f"This asks for {answers} answers, and the limit is {MOST_ANSWERS}. Send it in parts.")
        self._hold(self.seats, answers)

    def take_memory(self, size: int) -> None:
        self._hold(self.memory, size)

    async def submit(self, service: Service, job: Job) -> Run:
        salt = self.caller.salted(job.settings.get("cache_salt"))
        self.run = await service.submit(replace(job, settings=job.settings | {"cache_salt": salt}))
        self.held.callback(self.run.close)
        return self.run

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        assert self.run is not None
        async for piece in self.run:
            if completion := piece.delta.completion:
                self.finished.append(Finished(completion, piece.queue_seconds, time.time()))
            yield piece

    async def answers(self) -> list[Piece]:
        """Of a job that is not streamed, in order."""
        return sorted([piece async for piece in self.pieces()], key=lambda piece: piece.delta.index)

    def _hold(self, capacity: Capacity, amount: int) -> None:
        capacity.take(amount)
        self.held.callback(capacity.give_back, amount)


def path_of(scope: Scope) -> str:
    """Without the prefix under which the application is mounted, such as Serve's route_prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


def route_of(scope: Scope) -> tuple[str, str]:
    """The method and the route's pattern. Both are from a short list, whatever a client sends."""
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
    return method, getattr(scope.get("route"), "path", "(none)")
