"""Groups the pieces of a stream, since Ray's cost is by the message and one gateway receives them all."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from lorakit.server.service.protocol import Piece

# Of all streams together. A message takes a millisecond or two of the gateway's CPU.
_MESSAGES_A_SECOND = 400
_LONGEST_PAUSE_SECONDS = 1.0


def pause_among(streams: int) -> float:
    return min(streams / _MESSAGES_A_SECOND, _LONGEST_PAUSE_SECONDS)


async def in_bundles(run: AsyncIterable[Piece], pause: float) -> AsyncIterator[list[Piece]]:
    """At least `pause` seconds apart, but the first and the last go at once."""
    waiting: list[Piece] = []
    arrived = asyncio.Event()

    async def gather() -> None:
        try:
            async for piece in run:
                waiting.append(piece)
                arrived.set()
        finally:
            arrived.set()

    gathering = asyncio.create_task(gather())
    try:
        while waiting or not gathering.done():
            if waiting:
                bundle = waiting
                waiting = []
                yield bundle
                await asyncio.wait([gathering], timeout=pause)
            else:
                await arrived.wait()
                arrived.clear()
        gathering.result()
    finally:
        gathering.cancel()
