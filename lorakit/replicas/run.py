"""A job on a replica, as the gateway sees it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from ray.exceptions import RayActorError

from lorakit.base.errors import ClosedError, GenerationError
from lorakit.replicas.affinity import RoutingKey
from lorakit.replicas.bundles import pause_among
from lorakit.replicas.calls import Replicas, time_limit, unwrap
from lorakit.replicas.changes import ChangeSet
from lorakit.server.service.protocol import Job, Piece


class ReplicaRun:
    """Until its first piece has come, the death of its replica only moves it to another."""

    def __init__(self, replicas: Replicas, job: Job, key: RoutingKey | None) -> None:
        self.ids: list[str] = []
        self.model = ""
        self.prompt_lengths: list[int] = []
        self._has_pieces = False
        # An empty list says that the job is accepted, and None that it has ended.
        self._arrivals: asyncio.Queue[list[Piece] | Exception | None] = asyncio.Queue()
        self._receiving = asyncio.create_task(self._receive(replicas, job, key))

    async def accepted(self) -> None:
        await self._next()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        while (pieces := await self._next()) is not None:
            for piece in pieces:
                yield self._under_first_id(piece)

    def close(self) -> None:
        self._receiving.cancel()

    def give_up(self) -> None:
        self.close()
        self._arrivals.put_nowait(ClosedError())

    async def _next(self) -> list[Piece] | None:
        arrival = await self._arrivals.get()
        if isinstance(arrival, Exception):
            raise arrival
        return arrival

    async def _receive(self, replicas: Replicas, job: Job, key: RoutingKey | None) -> None:
        replicas.open_streams += job.streaming
        try:
            await replicas.until_answered(partial(self._attempt, replicas, job, key))
        except Exception as error:
            self._arrivals.put_nowait(error)
        else:
            self._arrivals.put_nowait(None)
        finally:
            replicas.open_streams -= job.streaming

    async def _attempt(self, replicas: Replicas, job: Job, key: RoutingKey | None, changes: ChangeSet) -> object:
        pause = pause_among(replicas.open_streams)
        response = replicas.streams.remote(changes, job, pause, routing_key=key)
        try:
            async with time_limit():
                opening = await anext(response)
            if not isinstance(opening, tuple):  # a refusal, or `Behind`
                return opening
            if not self.ids:
                self.ids, self.model, self.prompt_lengths = opening
                self._arrivals.put_nowait([])
            unfinished = len(self.ids)
            async for pieces in response:
                self._has_pieces = True
                self._arrivals.put_nowait(unwrap(pieces))
                unfinished -= sum(piece.delta.completion is not None for piece in pieces)
                if not unfinished:  # it is whole, whatever becomes of the replica now
                    break
        except RayActorError:
            if self._has_pieces:
                raise GenerationError("The replica stopped in the middle of this answer. Send it again.") from None
            raise
        except (asyncio.CancelledError, Exception):
            response.cancel()
            raise
        return None

    def _under_first_id(self, piece: Piece) -> Piece:
        """A retry makes new ids, and the client may already have been told the first."""
        delta = piece.delta
        first_id = self.ids[delta.index]
        if delta.completion is None or delta.completion.id == first_id:
            return piece
        completion = replace(delta.completion, id=first_id)
        return replace(piece, delta=replace(delta, completion=completion))
