"""The way from a body to a running job, for routes whose jobs may be chats with images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lorakit.server.http.exchange import Exchange
from lorakit.server.http.images import ImageFetcher, images_in
from lorakit.server.options import ServerOptions
from lorakit.server.service.protocol import Job, Run, Service


class Submitter:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._service = service
        self._fetcher = ImageFetcher(options.allow_image_host)

    async def submit(self, exchange: Exchange, make_job: Callable[[], Job]) -> Run:
        """Call it before a stream begins, so that a bad request is refused while the status can still say so."""
        job = await self._admit(exchange, make_job)
        return await exchange.submit(self._service, job)

    async def count_tokens(self, exchange: Exchange, make_job: Callable[[], Job]) -> int:
        job = await self._admit(exchange, make_job)
        return await self._service.count_tokens(exchange.as_callers(job))

    async def _admit(self, exchange: Exchange, make_job: Callable[[], Job]) -> Job:
        job = await exchange.offload(make_job)
        exchange.take_seats(job.seats)
        if not job.chat:
            return job
        images = await exchange.offload(partial(images_in, job.prompts[0]))
        if not images:
            return job
        await self._fetcher.inline(images, exchange)
        return replace(job, has_images=True)
