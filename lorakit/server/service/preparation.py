"""From a job to a call that the engine can run. Threads do it, since prompts, images and schemas can be slow."""

import os
import threading
from dataclasses import replace
from functools import partial

from lorakit.base.errors import LorakitError
from lorakit.base.settings import Request
from lorakit.engine.core import EngineCore
from lorakit.engine.intake.limits import LengthLimits
from lorakit.engine.loop.streams import Call
from lorakit.models.rope import Lengths
from lorakit.server import limits
from lorakit.server.service.logprob_limits import bounded_settings, check_logprobs
from lorakit.server.service.protocol import Job, ModelChoice
from lorakit.server.service.tokenizing import check_text_to_tokenize, last_tokens, token_spans
from lorakit.server.service.tokens import TokenSpans
from lorakit.server.workers import Workers

# More than the cores, since they also wait for an adapter's files and for the sandbox.
_THREADS = min(32, (os.cpu_count() or 1) + 4)
# Tokenising a large text can take hundreds of megabytes.
_THREADS_FOR_LARGE_TEXT = 2
_LARGE_TEXT_CHARACTERS = 2**14
_NEED_A_GRAMMAR = ("json_schema", "regex", "choice", "tools")


class Preparer:
    """Each kind of slow job has threads of its own, so that it can keep only its own kind waiting."""

    def __init__(self) -> None:
        self._for_plain = Workers("prepare", _THREADS)
        self._for_schemas = Workers("prepare-schema", _THREADS)
        self._for_images = Workers("prepare-image", _THREADS)
        self._for_large_text = Workers("prepare-large", _THREADS_FOR_LARGE_TEXT)
        self._jobs: dict[threading.Event, int] = {}  # from what cancels a job to its number of answers

    @property
    def answers_in_preparation(self) -> int:
        return sum(self._jobs.values())

    async def prepare(self, core: EngineCore, job: Job, adapter: ModelChoice) -> Call:
        cancelled = threading.Event()
        self._jobs[cancelled] = job.answers
        try:
            work = partial(_prepare, core, job, adapter, cancelled)
            return await self._workers_for(job).run(work, interrupt=cancelled.set)
        finally:
            del self._jobs[cancelled]

    async def count_tokens(self, core: EngineCore, job: Job, adapter: ModelChoice) -> int:
        cancelled = threading.Event()
        # The context does not bound this text, so with images too it belongs on the few threads.
        workers = self._for_large_text if job.is_large else self._workers_for(job)
        return await workers.run(partial(_count_tokens, core, job, adapter, cancelled), interrupt=cancelled.set)

    async def tokenize(self, core: EngineCore, text: str, adapter: ModelChoice) -> TokenSpans:
        workers = self._for_large_text if len(text) > _LARGE_TEXT_CHARACTERS else self._for_plain
        return await workers.run(partial(_tokenize, core, text, adapter))

    def cancel_all(self) -> None:
        for cancelled in self._jobs:
            cancelled.set()

    def _workers_for(self, job: Job) -> Workers:
        if job.has_images:
            return self._for_images
        if job.is_large or _repeated_characters(job) > _LARGE_TEXT_CHARACTERS:
            return self._for_large_text
        if any(job.settings.get(name) for name in _NEED_A_GRAMMAR):
            return self._for_schemas
        return self._for_plain


def _repeated_characters(job: Job) -> int:
    """An embedding's prompt is tokenised with each text, so a small body can hold much work."""
    return len(job.settings.get("prompt", "")) * len(job.prompts)


def _prepare(core: EngineCore, job: Job, adapter: ModelChoice, cancelled: threading.Event) -> Call:
    prompts = job.prompts
    if job.task != "generate":
        settings = job.settings | {"adapter": adapter}
        most_tokens = limits.MOST_TOKENS_IN_TEXTS
        return core.prepare_task(job.task, prompts, settings, most_tokens=most_tokens, cancelled=cancelled)
    if job.truncate:
        tokenizer = core.intake.chat_tokenizer_of(adapter).tokenizer
        prompts = [last_tokens(tokenizer, text, job.truncate) for text in prompts]
    batch = [Request(prompt) for prompt in prompts]
    settings = bounded_settings(job) | {"adapter": adapter}
    try:
        call = core.prepare(batch, settings, chat=job.chat, copies=job.copies, cancelled=cancelled)
    except LorakitError as error:
        if len(prompts) == 1:  # which to the client is no batch
            error.item = None
        raise
    check_logprobs(job, call)
    return call


def _count_tokens(core: EngineCore, job: Job, adapter: ModelChoice, cancelled: threading.Event) -> int:
    """Clients count to learn how much they must cut, so a prompt that does not fit is counted too."""
    longest = max(limits.MOST_TOKENS_TO_TOKENIZE, core.intake.limits.most_tokens)
    intake = replace(core.intake, limits=LengthLimits(Lengths(longest), longest))
    settings = job.settings | {"adapter": adapter, "max_tokens": None}
    sequences, _ = intake.prepare(Request(job.prompts[0]), settings, job.chat, 1, cancelled)
    return sequences[0].prompt_length


def _tokenize(core: EngineCore, text: str, adapter: ModelChoice) -> TokenSpans:
    tokenizer = core.intake.chat_tokenizer_of(adapter).tokenizer
    check_text_to_tokenize(tokenizer, text)
    return token_spans(tokenizer, text)
