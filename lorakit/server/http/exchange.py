"""One HTTP request from start to end: who sent it, what it holds, and what became of it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from http import HTTPMethod
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Scope

from lorakit.base.errors import RequestError
from lorakit.results import Completion
from lorakit.server import limits
from lorakit.server.http.access import Caller
from lorakit.server.http.connection import CLIENT_LEFT
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.service.protocol import Job, Piece, Run, Service
from lorakit.server.workers import Workers

# A body of this size can take some 20 ms to parse.
_LARGE_BODY_BYTES = 2**16

_Result = TypeVar("_Result")


class SharedResources:
    """What the requests of one server share."""

    def __init__(self, seats: int) -> None:
        self.seats = limits.Capacity(seats, "requests at once")  # each answer takes one
        self.memory = limits.Capacity(limits.MOST_BYTES_HELD, "bytes of requests in memory")
        # Parsing holds the GIL, so more threads would be no faster, and the loop would wait for each in turn.
        self.parser = Workers("parse", threads=1)
        self.writing_turn = asyncio.Lock()
        self.resumed = asyncio.Event()  # cleared between /pause and /resume
        self.resumed.set()


@dataclass(frozen=True)
class FinishedAnswer:
    completion: Completion
    queue_seconds: float | None
    time: float


@dataclass
class Exchange:
    shared: SharedResources
    protocol: HttpProtocol
    caller: Caller = field(default_factory=Caller)
    started: float = field(default_factory=time.time)
    body_bytes: int = 0
    status: int = CLIENT_LEFT  # until a reply begins. A stream that fails or is cut changes it again
    is_server_error: bool = False  # a protocol may give one a status below 500
    run: Run | None = None
    finished: list[FinishedAnswer] = field(default_factory=list)
    # The gate unwinds it however the request ends, so no route has anything to release.
    held: ExitStack = field(default_factory=ExitStack)

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.state.exchange
        return exchange

    @property
    def is_large(self) -> bool:
        return self.body_bytes > _LARGE_BODY_BYTES

    @property
    def is_answered(self) -> bool:
        return self.run is not None and len(self.finished) == len(self.run.ids)

    def take_seats(self, answers: int) -> None:
        if answers > limits.MOST_ANSWERS:
            raise RequestError(
                f"This asks for {answers} answers, and the limit is {limits.MOST_ANSWERS}. Send it in parts."
            )
        self._hold(self.shared.seats, answers)

    def take_memory(self, size: int) -> None:
        self._hold(self.shared.memory, size)

    async def offload(self, work: Callable[[], _Result]) -> _Result:
        """Do work whose cost grows with the body: at once if that is small, and otherwise off the event loop."""
        return await self.shared.parser.run(work) if self.is_large else work()

    def as_callers(self, job: Job) -> Job:
        """In its key's part of the caches, and marked if its body was large."""
        salt = self.caller.salted(job.settings.get("cache_salt"))
        return replace(job, settings=job.settings | {"cache_salt": salt}, is_large=self.is_large)

    async def submit(self, service: Service, job: Job) -> Run:
        await self.shared.resumed.wait()
        self.run = await service.submit(self.as_callers(job))
        self.held.callback(self.run.close)
        return self.run

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        assert self.run is not None
        async for piece in self.run:
            completion = piece.delta.completion
            if completion:
                self.finished.append(FinishedAnswer(completion, piece.queue_seconds, time.time()))
            yield piece

    async def answers(self) -> list[Piece]:
        """Those of a job that is not streamed, in order."""
        pieces = [piece async for piece in self.pieces()]
        return sorted(pieces, key=lambda piece: piece.delta.index)

    def _hold(self, capacity: limits.Capacity, amount: int) -> None:
        capacity.take(amount)
        self.held.callback(capacity.give_back, amount)


def path_of(scope: Scope) -> str:
    """Without the prefix under which the application is mounted, such as Ray Serve's route_prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


def route_of(scope: Scope) -> tuple[str, str]:
    """The method and the route's pattern. Both are from a short list, whatever a client sends."""
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
    return method, getattr(scope.get("route"), "path", "(none)")
