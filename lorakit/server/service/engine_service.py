"""The `Service` of an engine in this process."""

import asyncio
import weakref
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from typing import Any

from prometheus_client import Metric

from lorakit.base.errors import ClosedError, GenerationError, LorakitError
from lorakit.base.events import AdmitEvent, Event, TaskName, as_row
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.driver import BROKEN
from lorakit.engine.loop.streams import Call
from lorakit.server import limits
from lorakit.server.monitoring.engine_metrics import EngineMetrics
from lorakit.server.monitoring.health import Health
from lorakit.server.options import ServerOptions
from lorakit.server.service.catalog import Catalog
from lorakit.server.service.engine_run import EngineRun
from lorakit.server.service.logprob_limits import count_prompt_logprobs
from lorakit.server.service.preparation import Preparer
from lorakit.server.service.protocol import Description, Job, Json, ModelChoice
from lorakit.server.service.tokenizing import TokenDecoder
from lorakit.server.service.tokens import TokenSpans
from lorakit.server.workers import Workers

_EVENTS_KEPT = 20_000


class EngineService:
    def __init__(self, core: EngineCore, options: ServerOptions) -> None:
        # FastAPI's caches outlive an application, and must not keep the weights alive.
        self._core = partial(_open_core, weakref.ref(core))
        stats: dict[str, Any] = core.stats() | {"default_adapter": core.intake.default_adapter}
        if options.served_model_name and core.intake.default_adapter is None:
            stats["model"] = options.served_model_name[0]
        self._description = Description(**{field.name: stats[field.name] for field in fields(Description)})
        self._default_settings = {"logprobs_mode": options.logprobs_mode}
        self._preparer = Preparer()
        self._base_decoder = TokenDecoder(core.model.chat_tokenizer.tokenizer)
        self._decoding_thread = Workers("decode", threads=1)  # it holds the GIL, so more would be no faster
        self._prompt_logprobs = limits.Capacity(limits.MOST_LOGPROBS_HELD, "log-probabilities of prompts")
        self._runs: weakref.WeakValueDictionary[str | None, EngineRun] = weakref.WeakValueDictionary()
        self._metrics = EngineMetrics()
        self._health = Health()
        self._has_given_up = False
        with ExitStack() as held:
            self._catalog = held.enter_context(closing(Catalog(self._core, options)))
            self._trace = held.enter_context(
                core.trace(None, text=options.trace_text, max_events=_EVENTS_KEPT, public=True)
            )
            held.enter_context(core.hooks.add("*", self._observe))
            self._held = held.pop_all()

    async def describe(self) -> Description:
        return self._description

    async def submit(self, job: Job) -> EngineRun:
        if self._core().driver.is_broken:
            raise GenerationError(BROKEN)
        adapter = await self._adapter_for(job.model)
        if job.task == "generate":
            job = replace(job, settings=self._default_settings | job.settings)
        call = await self._prepare(job, adapter)

        model = adapter if isinstance(adapter, str) else self._description.model
        run = EngineRun(job, call, model, self._decoder_for(call), self._decoding_thread)
        prompt_logprobs = count_prompt_logprobs(job, call)
        self._prompt_logprobs.take(prompt_logprobs)
        run.held.callback(self._prompt_logprobs.give_back, prompt_logprobs)
        self._runs.update(dict.fromkeys(run.ids, run))
        run.inbox.submit()
        return run

    async def count_tokens(self, job: Job) -> int:
        adapter = await self._adapter_for(job.model)
        return await self._preparer.count_tokens(self._core(), job, adapter)

    async def tokenize(self, text: str, model: ModelChoice) -> TokenSpans:
        adapter = await self._adapter_for(model)
        return await self._preparer.tokenize(self._core(), text, adapter)

    async def adapters(self) -> list[str]:
        return await asyncio.to_thread(lambda: self._core().registry.names())

    async def adapter_tasks(self) -> dict[str, TaskName | None]:
        names = await self.adapters()
        return {name: self._core().registry.known_task(name) for name in names}

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await self._catalog.load(name, source, replace)

    async def unload(self, name: str) -> None:
        await self._catalog.unload(name)

    async def problem(self) -> str | None:
        return await self._health.problem(self._core())

    async def metrics(self) -> list[Metric]:
        preparing = {"requests_preparing": self._preparer.answers_in_preparation}
        return self._metrics.collect(self._core().stats() | preparing)

    async def events(self, limit: int) -> list[Json]:
        newest = self._trace.events[-limit:]
        return await asyncio.to_thread(lambda: [as_row(event) for event in newest])

    async def explain(self, request_id: str) -> str:
        return await asyncio.to_thread(self._trace.explain, request_id)

    def give_up(self) -> None:
        """End this server's requests, and leave the engine's others alone."""
        self._has_given_up = True
        self._preparer.cancel_all()
        for run in set(self._runs.values()):
            run.inbox.cancel()

    def close(self) -> None:
        self._held.close()

    async def _adapter_for(self, model: ModelChoice) -> ModelChoice:
        """A replica overrides this, to catch up with the others first."""
        return await self._catalog.adapter_for(model)

    async def _prepare(self, job: Job, adapter: ModelChoice) -> Call:
        try:
            call = await self._preparer.prepare(self._core(), job, adapter)
        except LorakitError:
            self._refuse_if_given_up()  # which is then why the preparation ended
            raise
        self._refuse_if_given_up()
        return call

    def _refuse_if_given_up(self) -> None:
        if self._has_given_up:
            raise ClosedError

    def _decoder_for(self, call: Call) -> TokenDecoder:
        tokenizer = call.sequences[0].tokenizer
        if tokenizer is self._base_decoder.tokenizer:
            return self._base_decoder
        return TokenDecoder(tokenizer)  # an adapter's own

    def _observe(self, event: Event) -> None:
        self._metrics.observe(event)
        self._health.observe(event)
        if isinstance(event, AdmitEvent) and not event.resumed:
            run = self._runs.get(event.request_id)
            if run:
                run.queue_seconds[event.request_id] = event.queue_seconds


def _open_core(reference: weakref.ref[EngineCore]) -> EngineCore:
    core = reference()
    if core is None or core.is_closed:
        raise ClosedError
    return core
