"""A job on a replica, as the gateway sees it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from ray.exceptions import RayActorError

from lorakit.base.errors import ClosedError, GenerationError
from lorakit.replicas.affinity import Route
from lorakit.replicas.bundles import pause_among
from lorakit.replicas.calls import Replicas, patiently, unwrap
from lorakit.replicas.changes import Update
from lorakit.server.service.protocol import Job, Piece


class ReplicaRun:
    """Until its first piece has come, the death of its replica only moves it to another."""

    def __init__(self, replicas: Replicas, job: Job, route: Route | None) -> None:
        self.ids: list[str] = []
        self.model = ""
        self._has_pieces = False
        # An empty list says that the job is accepted, and None that it has ended.
        self._arrivals: asyncio.Queue[list[Piece] | Exception | None] = asyncio.Queue()
        self._receiving = asyncio.create_task(self._receive(replicas, job, route))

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
        if isinstance(arrival := await self._arrivals.get(), Exception):
            raise arrival
        return arrival

    async def _receive(self, replicas: Replicas, job: Job, route: Route | None) -> None:
        replicas.open_streams += job.streaming
        try:
            await replicas.until_answered(partial(self._attempt, replicas, job, route))
        except Exception as error:
            self._arrivals.put_nowait(error)
        else:
            self._arrivals.put_nowait(None)
        finally:
            replicas.open_streams -= job.streaming

    async def _attempt(self, replicas: Replicas, job: Job, route: Route | None, update: Update) -> object:
        response = replicas.streams.remote(update, job, pause_among(replicas.open_streams), route=route)
        try:
            async with patiently():
                opening = await anext(response)
            if not isinstance(opening, tuple):
                return opening
            if not self.ids:
                self.ids, self.model = opening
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
        if delta.completion is None or delta.completion.id == self.ids[delta.index]:
            return piece
        return replace(piece, delta=replace(delta, completion=replace(delta.completion, id=self.ids[delta.index])))
