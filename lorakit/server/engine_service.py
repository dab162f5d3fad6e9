"""The `Service` of an engine in this process."""

import asyncio
import re
import weakref
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial

from prometheus_client import Metric

from lorakit.checks import Checker
from lorakit.engine.driver import BROKEN
from lorakit.engine.engine import Engine, parts_of, prepare_call
from lorakit.engine.streams import Call
from lorakit.errors import ClosedError, GenerationError, LorakitError, RequestError
from lorakit.events import AdmitEvent, Event
from lorakit.request import Request
from lorakit.server.catalog import Catalog
from lorakit.server.engine_metrics import EngineMetrics
from lorakit.server.engine_run import EngineRun, Speller
from lorakit.server.health import Health
from lorakit.server.limits import MOST_CHARACTERS_TO_TOKENIZE
from lorakit.server.options import ServerOptions
from lorakit.server.service import Description, Job, Json, ModelChoice
from lorakit.tracing.exports import row_of

_EVENTS_KEPT = 20_000
_ITEM = re.compile(r"^Item \d+ of the batch: ")

_check = Checker(RequestError)


class EngineService:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        # FastAPI's caches outlive an application, and must not keep the weights alive.
        self._engine = partial(_alive, weakref.ref(engine))
        stats = engine.stats()
        self._description = Description(**{field.name: stats[field.name] for field in fields(Description)})
        self._speller = Speller(engine.tokenizer)
        self._runs: weakref.WeakValueDictionary[str | None, EngineRun] = weakref.WeakValueDictionary()
        self._metrics, self._health = EngineMetrics(), Health()
        self._has_given_up = False
        with ExitStack() as held:
            self._catalog = held.enter_context(closing(Catalog(self._engine, options)))
            self._trace = held.enter_context(engine.trace(text=options.trace_text, max_events=_EVENTS_KEPT))
            held.enter_context(engine.on("*", self._observe))
            self.close = held.pop_all().close

    async def describe(self) -> Description:
        return self._description

    async def submit(self, job: Job) -> EngineRun:
        if parts_of(self._engine()).driver.is_broken:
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
        return await asyncio.to_thread(lambda: self._engine().adapters)

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await self._catalog.load(name, source, replace)

    async def unload(self, name: str) -> None:
        await self._catalog.unload(name)

    async def problem(self) -> str | None:
        return await self._health.problem(self._engine())

    async def metrics(self) -> list[Metric]:
        return self._metrics.collect(self._engine().stats())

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
        prompts, count = job.prompts, len(job.prompts)
        if job.truncate:
            prompts = [[token for token, *_ in self._tokenize(text, adapter)[-job.truncate :]] for text in prompts]
        seed = job.settings.get("seed")
        # The first copies go first, so that an error counts prompts as the client does.
        batch = [
            Request(each, seed=None if seed is None else seed + copy) for copy in range(job.copies) for each in prompts
        ]
        settings = job.settings | {"adapter": adapter}
        alone = prompts[0] or batch[0]  # by itself, an empty list would be an empty batch
        try:
            call = prepare_call(self._engine(), batch if len(batch) > 1 else alone, settings, job.chat)
        except LorakitError as error:  # to the client, the copies of one prompt are no batch
            raise type(error)(_ITEM.sub("", str(error)) if count == 1 else str(error)) from None
        return replace(call, sequences=[each for first in range(count) for each in call.sequences[first::count]])

    def _tokenize(self, text: str, adapter: ModelChoice) -> list[tuple[int, int, int]]:
        _check.whole("The number of characters to tokenise", len(text), 0, MOST_CHARACTERS_TO_TOKENIZE)
        tokenizer = parts_of(self._engine()).intake.language_of(adapter).tokenizer
        encoded = tokenizer(_check.text("The text", text), return_offsets_mapping=True, verbose=False)
        return [(token, *span) for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)]

    def _observe(self, event: Event) -> None:
        self._metrics.observe(event)
        self._health.observe(event)
        if isinstance(event, AdmitEvent) and not event.resumed and (run := self._runs.get(event.request_id)):
            run.queue_seconds[event.request_id] = event.queue_seconds


def _alive(reference: weakref.ref[Engine]) -> Engine:
    if (engine := reference()) is None:
        raise ClosedError
    return engine
