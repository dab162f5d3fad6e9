"""The `Service` of an engine in this process."""

import asyncio
import weakref
from contextlib import ExitStack, closing
from dataclasses import fields
from functools import partial

from prometheus_client import Metric

from lorakit.base.checks import Checker
from lorakit.base.errors import ClosedError, GenerationError, LorakitError, RequestError
from lorakit.base.events import AdmitEvent, Event
from lorakit.base.settings import Request
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.driver import BROKEN
from lorakit.engine.loop.streams import Call
from lorakit.server.http.limits import MOST_CHARACTERS_TO_TOKENIZE
from lorakit.server.monitoring.engine_metrics import EngineMetrics
from lorakit.server.monitoring.health import Health
from lorakit.server.options import ServerOptions
from lorakit.server.service.catalog import Catalog
from lorakit.server.service.engine_run import EngineRun, Speller
from lorakit.server.service.protocol import Description, Job, Json, ModelChoice
from lorakit.tracing.exports import row_of

_EVENTS_KEPT = 20_000

_check = Checker(RequestError)


class EngineService:
    def __init__(self, core: EngineCore, options: ServerOptions) -> None:
        # FastAPI's caches outlive an application, and must not keep the weights alive.
        self._core = partial(_alive, weakref.ref(core))
        stats = core.stats()
        self._description = Description(**{field.name: stats[field.name] for field in fields(Description)})
        self._speller = Speller(core.model.chat_tokenizer.tokenizer)
        self._runs: weakref.WeakValueDictionary[str | None, EngineRun] = weakref.WeakValueDictionary()
        self._metrics, self._health = EngineMetrics(), Health()
        self._has_given_up = False
        with ExitStack() as held:
            self._catalog = held.enter_context(closing(Catalog(self._core, options)))
            self._trace = held.enter_context(
                core.trace(None, text=options.trace_text, max_events=_EVENTS_KEPT, public=True)
            )
            held.enter_context(core.hooks.add("*", self._observe))
            self.close = held.pop_all().close

    async def describe(self) -> Description:
        return self._description

    async def submit(self, job: Job) -> EngineRun:
        if self._core().driver.is_broken:
            raise GenerationError(BROKEN)
        adapter = await self._adapter_for(job.model)
        # Tokenising and reading an adapter would stall every other task on the loop.
        call = await asyncio.to_thread(self._prepare, job, adapter)
        if self._has_given_up:
            raise ClosedError
        tokenizer = call.sequences[0].tokenizer
        speller = self._speller if tokenizer is self._speller.tokenizer else Speller(tokenizer)
        run = EngineRun(job, call, adapter if isinstance(adapter, str) else self._description.model, speller)
        self._runs.update(dict.fromkeys(run.ids, run))
        run.inbox.submit()
        return run

    async def tokenize(self, text: str, model: ModelChoice) -> list[tuple[int, int, int]]:
        return await asyncio.to_thread(self._tokenize, text, await self._adapter_for(model))

    async def adapters(self) -> list[str]:
        return await asyncio.to_thread(lambda: self._core().registry.names())

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await self._catalog.load(name, source, replace)

    async def unload(self, name: str) -> None:
        await self._catalog.unload(name)

    async def problem(self) -> str | None:
        return await self._health.problem(self._core())

    async def metrics(self) -> list[Metric]:
        return self._metrics.collect(self._core().stats())

    async def events(self, limit: int) -> list[Json]:
        return await asyncio.to_thread(list, map(row_of, self._trace.events[-limit:]))

    async def explain(self, request_id: str) -> str:
        return await asyncio.to_thread(self._trace.explain, request_id)

    def give_up(self) -> None:
        """End this server's requests, and leave the engine's others alone."""
        self._has_given_up = True
        for run in set(self._runs.values()):
            run.inbox.cancel()

    async def _adapter_for(self, model: ModelChoice) -> ModelChoice:
        """A replica catches up with the others here."""
        return await self._catalog.adapter_for(model)

    def _prepare(self, job: Job, adapter: ModelChoice) -> Call:
        prompts = job.prompts
        if job.truncate:
            prompts = [[token for token, *_ in self._tokenize(text, adapter)[-job.truncate :]] for text in prompts]
        settings = job.settings | {"adapter": adapter}
        try:
            return self._core().prepare(list(map(Request, prompts)), settings, chat=job.chat, copies=job.copies)
        except LorakitError as error:
            if len(prompts) == 1:  # which to the client is no batch
                error.item = None
            raise

    def _tokenize(self, text: str, adapter: ModelChoice) -> list[tuple[int, int, int]]:
        _check.whole("The number of characters to tokenise", len(text), 0, MOST_CHARACTERS_TO_TOKENIZE)
        tokenizer = self._core().intake.chat_tokenizer_of(adapter).tokenizer
        encoded = tokenizer(_check.text("The text", text), return_offsets_mapping=True, verbose=False)
        return [(token, *span) for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)]

    def _observe(self, event: Event) -> None:
        self._metrics.observe(event)
        self._health.observe(event)
        if isinstance(event, AdmitEvent) and not event.resumed and (run := self._runs.get(event.request_id)):
            run.queue_seconds[event.request_id] = event.queue_seconds


def _alive(reference: weakref.ref[EngineCore]) -> EngineCore:
    if (core := reference()) is None or core.is_closed:
        raise ClosedError
    return core
