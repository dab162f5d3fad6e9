"""The `Service` of an engine in this process. No other part of the server reaches into the engine."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path

from prometheus_client import Metric
from transformers import PreTrainedTokenizerBase

from lorakit.checks import Checker
from lorakit.engine.assembly import Parts
from lorakit.engine.binding import Binder
from lorakit.engine.driver import BROKEN
from lorakit.engine.engine import Engine
from lorakit.engine.streams import Call
from lorakit.errors import AdapterError, ClosedError, GenerationError, LorakitError, RequestError
from lorakit.events import AdmitEvent, DecodeEvent, Event, FinishEvent, PrefillEvent
from lorakit.hub import hub_id_of
from lorakit.lora.registry import AdapterRegistry
from lorakit.request import Request
from lorakit.server.engine_metrics import EngineMetrics
from lorakit.server.engine_run import EngineRun, Speller
from lorakit.server.limits import MOST_CHARACTERS_TO_TOKENIZE
from lorakit.server.options import ServerOptions
from lorakit.server.service import Description, Job, Json, ModelChoice
from lorakit.server.sources import Sources, refuse_pickle
from lorakit.tracing.exports import row_of

# What clients of TGI, and huggingface-hub's, send when their user names no model.
_PLACEHOLDERS = ("tgi", "dummy")
_EVENTS_KEPT = 20_000
_PROBE_SECONDS = 2
_STUCK_SECONDS = 120

_check = Checker(RequestError)


class EngineService:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        # FastAPI's caches outlive an application, and must not keep the weights alive.
        self._reference = weakref.ref(engine)
        stats, registry = engine.stats(), self._parts.intake.registry
        self._description = Description(**{field.name: stats[field.name] for field in fields(Description)})
        self._base_names = {"", engine.model, hub_id_of(engine.model)}  # LoRAX's clients send ""
        self._speller = Speller(engine.tokenizer)
        self._sources = Sources(
            _served_folder(registry), [*options.allow_folder, *_folders_of(registry)], options.allow_hub
        )
        self._runs: weakref.WeakValueDictionary[str | None, EngineRun] = weakref.WeakValueDictionary()
        self._metrics = EngineMetrics()
        self._is_suspect = False  # an answer has failed, and no step has worked since
        self._has_given_up = False
        with ExitStack() as held:
            # A thread each, so that a slow download holds up neither an admin nor the tokenising of prompts.
            self._admin_thread, self._demand_thread = (ThreadPoolExecutor(1, "lorakit-load") for _ in range(2))
            for thread in (self._admin_thread, self._demand_thread):
                held.callback(thread.shutdown, wait=False, cancel_futures=True)
            self._trace = held.enter_context(engine.trace(text=options.trace_text, max_events=_EVENTS_KEPT))
            held.enter_context(engine.on("*", self._observe))
            self.close = held.pop_all().close

    async def describe(self) -> Description:
        return self._description

    async def submit(self, job: Job) -> EngineRun:
        if self._parts.driver.is_broken:
            raise GenerationError(BROKEN)
        adapter = await self._adapter_for(job.model)
        # Tokenising and reading an adapter would stall every other task on the loop.
        call, speller = await asyncio.to_thread(self._prepare, job, adapter)
        if self._has_given_up:
            raise ClosedError
        run = EngineRun(job, call, adapter if isinstance(adapter, str) else self._description.model, speller)
        self._runs.update(dict.fromkeys(run.ids, run))
        run.inbox.submit()
        return run

    async def tokenize(self, text: str, model: ModelChoice) -> list[tuple[int, int, int]]:
        return await asyncio.to_thread(self._tokenize, text, await self._adapter_for(model))

    async def adapters(self) -> list[str]:
        return await asyncio.to_thread(self._parts.intake.registry.names)

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await asyncio.wrap_future(self._admin_thread.submit(self._load, name, source, replace))

    async def unload(self, name: str) -> None:
        await asyncio.wrap_future(self._admin_thread.submit(self._engine.unload_adapter, name))

    async def problem(self) -> str | None:
        driver = self._parts.driver
        if driver.is_broken:
            return BROKEN
        if driver.turn_seconds > _STUCK_SECONDS:
            return f"The engine has been in one step for {driver.turn_seconds:.0f} seconds."
        if self._is_suspect:  # only another request can tell whether the fault was the engine's
            try:
                await asyncio.wait_for(self._engine.agenerate([0], adapter=None, max_tokens=1), _PROBE_SECONDS)
            except GenerationError:
                return "The engine's steps are failing. The server's log says why."
            except TimeoutError:  # it is busy
                pass
        return None

    async def metrics(self) -> list[Metric]:
        return self._metrics.collect(self._engine.stats())

    async def events(self, limit: int) -> list[Json]:
        return await asyncio.to_thread(list, map(row_of, self._trace.events[-limit:]))

    async def explain(self, request_id: str) -> str:
        return await asyncio.to_thread(self._trace.explain, request_id)

    def give_up(self) -> None:
        """End this server's requests, and leave the engine's others alone."""
        self._has_given_up = True
        for run in set(self._runs.values()):
            run.inbox.cancel()

    @property
    def _engine(self) -> Engine:
        if (engine := self._reference()) is None:
            raise ClosedError
        return engine

    @property
    def _parts(self) -> Parts:
        return self._engine._open()

    async def _adapter_for(self, model: ModelChoice) -> ModelChoice:
        """As the engine's `adapter=`, where None is the base."""
        if isinstance(model, dict):
            blend: dict[str, float] = {}
            for wanted, weight in model.items():
                name = await self._name_for(wanted)
                blend[name] = blend.get(name, 0.0) + weight
            return blend
        if model is None or (model in _PLACEHOLDERS and model not in await self.adapters()):
            return self._engine.default_adapter
        return None if model in self._base_names else await self._name_for(model)

    async def _name_for(self, wanted: str) -> str:
        entries = self._parts.intake.registry.entries
        if "/" not in wanted or wanted in entries:
            return wanted
        shadowed = {name for name, entry in list(entries.items()) if not entry.from_directory}
        name, source = await asyncio.to_thread(self._sources.on_demand, wanted, shadowed)
        if source and name not in entries:
            await asyncio.wrap_future(self._demand_thread.submit(self._load_once, name, source))
        return name

    def _load_once(self, name: str, source: str) -> None:
        if name not in self._parts.intake.registry.entries:
            self._engine.load_adapter(name, source)

    def _load(self, name: str, source: str | None, may_replace: bool) -> None:
        entry = self._parts.intake.registry.entries.get(name)
        if entry and not entry.from_directory and not may_replace:
            raise AdapterError(f"An adapter named {name!r} has already been loaded. Set load_inplace to replace it.")
        if source is None:
            self._reload(name)
        else:
            self._engine.load_adapter(name, self._sources.to_load(source))

    def _reload(self, name: str) -> None:
        registry = self._parts.intake.registry
        if (entry := registry.entries.get(name)) is None:
            registry.resolve(name)
        elif entry.reopen is None:
            raise AdapterError(f"{name!r} did not come from a folder, so loading it again needs its source.")
        else:
            registry.refresh(name, entry, refuse_pickle(entry.reopen()))
        self._parts.driver.flush()

    def _prepare(self, job: Job, adapter: ModelChoice) -> tuple[Call, Speller]:
        prompts, count = job.prompts, len(job.prompts)
        if job.truncate:
            prompts = [[token for token, *_ in self._tokenize(text, adapter)[-job.truncate :]] for text in prompts]
        seed = job.settings.get("seed")
        # The first copies go first, so that an error counts prompts as the client does.
        batch = [
            Request(each, seed=None if seed is None else seed + copy) for copy in range(job.copies) for each in prompts
        ]
        call = self._engine._prepare(
            batch if len(batch) > 1 else prompts[0], job.settings | {"adapter": adapter}, job.chat
        )
        call = replace(call, sequences=[each for first in range(count) for each in call.sequences[first::count]])
        tokenizer = call.sequences[0].tokenizer
        return call, self._speller if tokenizer is self._speller.tokenizer else Speller(tokenizer)

    def _tokenize(self, text: str, adapter: ModelChoice) -> list[tuple[int, int, int]]:
        _check.whole("The number of characters to tokenise", len(text), 0, MOST_CHARACTERS_TO_TOKENIZE)
        encoded = self._tokenizer(adapter)(_check.text("The text", text), return_offsets_mapping=True, verbose=False)
        return [(token, *span) for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)]

    def _tokenizer(self, adapter: ModelChoice) -> PreTrainedTokenizerBase:
        intake = self._parts.intake
        return Binder(intake.registry, intake.base).bind(adapter, "").language.tokenizer

    def _observe(self, event: Event) -> None:
        self._metrics.observe(event)
        match event:
            case DecodeEvent() | PrefillEvent():
                self._is_suspect = False
            case FinishEvent(finish_reason="error"):
                self._is_suspect = True
            case AdmitEvent(resumed=False) if run := self._runs.get(event.request_id):
                run.queue_seconds[event.request_id] = event.queue_seconds


def _served_folder(registry: AdapterRegistry) -> Path | None:
    return registry._directory.folder if registry._directory else None


def _folders_of(registry: AdapterRegistry) -> list[Path]:
    """Of the adapters that the server's owner has loaded, which a training run may save again."""
    folders = []
    for entry in list(registry.entries.values()):
        with suppress(LorakitError):  # its files have gone
            if entry.reopen and not entry.from_directory and (weights := entry.reopen().weights_path):
                folders.append(weights.parent)
    return folders
