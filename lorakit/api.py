"""The public face of the engine."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, Unpack, overload

from lorakit.base.errors import ClosedError
from lorakit.base.events import TaskName
from lorakit.base.hooks import Hook
from lorakit.base.keywords import (
    ChatKeywords,
    ClassifyKeywords,
    EmbedKeywords,
    EngineKeywords,
    EvaluationKeywords,
    GenerateKeywords,
    OneChatKeywords,
    OneGenerateKeywords,
    ServerKeywords,
)
from lorakit.base.options import EngineOptions, Source
from lorakit.base.settings import CHAT_SETTINGS, GENERATE_SETTINGS, Request
from lorakit.base.signatures import with_keywords
from lorakit.base.task_settings import CLASSIFY_SETTINGS, EMBED_SETTINGS
from lorakit.engine.assembly import assemble
from lorakit.engine.comparison import Comparison, requests_to_compare
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.streams import AsyncStream, Call, Stream, acomplete, complete
from lorakit.engine.tasks.calls import classifications, embeddings
from lorakit.evaluation.options import EvaluationOptions
from lorakit.results import Classification, Completion
from lorakit.server.options import ServerOptions
from lorakit.tracing.recording import Recording
from lorakit.tracing.trace import MAX_EVENTS

if TYPE_CHECKING:
    from rich.console import RenderableType
    from transformers import PreTrainedTokenizerBase

    from lorakit.backends.protocol import Floats
    from lorakit.evaluation.report import Report
    from lorakit.server.running import BackgroundServer

Prompt: TypeAlias = str | list[int] | Request
Prompts: TypeAlias = list[str] | list[list[int]] | list[Request] | list[Prompt]
Conversation: TypeAlias = str | Sequence[Mapping[str, Any]] | Request
Texts: TypeAlias = str | Request | Iterable[Any]
Awaited: TypeAlias = Coroutine[Any, Any, Completion]
AwaitedBatch: TypeAlias = Coroutine[Any, Any, list[Completion]]


class Engine:
    """One base model and its adapters. Calls from any number of threads and tasks share batches."""

    @with_keywords(EngineOptions.declared())
    def __init__(self, model: Source | None = None, **options: Unpack[EngineKeywords]) -> None:
        """Load `model`, which is a hub id or a folder.

        Left out, it is the base that the `adapters` name, or SmolLM2-135M-Instruct if there are none.
        """
        self._open_core: EngineCore | None = assemble(model, EngineOptions.parse(options))
        self._servers: list[BackgroundServer] = []
        # Also runs at exit, where a thread that is still inside the compiled core must not be cut off.
        self._shut_down = weakref.finalize(self, _shut_down, self._core, self._servers)

    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[False] = False, **settings: Unpack[OneGenerateKeywords]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompts, *, stream: Literal[False] = False, **settings: Unpack[GenerateKeywords]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Prompt | Prompts, *, stream: Literal[True], **settings: Unpack[GenerateKeywords]
    ) -> Stream: ...
    @overload
    def generate(
        self, prompt: Prompt | Prompts, *, stream: bool = False, **settings: Unpack[GenerateKeywords]
    ) -> Any: ...
    @with_keywords(GENERATE_SETTINGS)
    def generate(self, prompt: Any, *, stream: bool = False, **settings: Any) -> Any:
        """Continue text or token ids, with no chat template, and give a `Completion`.

        A list of prompts or `Request`s runs as one batch, and gives a list. So does `n`.
        With `stream=True` the result is an iterator of `Delta`s.
        """
        call = self._prepare(prompt, settings, chat=False)
        return Stream(call) if stream else complete(call)

    @overload
    def chat(
        self, messages: Conversation, *, stream: Literal[False] = False, **settings: Unpack[OneChatKeywords]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: list[Request], *, stream: Literal[False] = False, **settings: Unpack[ChatKeywords]
    ) -> list[Completion]: ...
    @overload
    def chat(
        self, messages: Conversation | list[Request], *, stream: Literal[True], **settings: Unpack[ChatKeywords]
    ) -> Stream: ...
    @overload
    def chat(
        self, messages: Conversation | list[Request], *, stream: bool = False, **settings: Unpack[ChatKeywords]
    ) -> Any: ...
    @with_keywords(CHAT_SETTINGS)
    def chat(self, messages: Any, *, stream: bool = False, **settings: Any) -> Any:
        """Answer a string or a list of messages through the chat template, and give a `Completion`.

        A list of `Request`s runs as one batch, and gives a list. So does `n`.
        With `stream=True` the result is an iterator of `Delta`s.
        """
        call = self._prepare(messages, settings, chat=True)
        return Stream(call) if stream else complete(call)

    @overload
    def agenerate(
        self, prompt: Prompt, *, stream: Literal[False] = False, **settings: Unpack[OneGenerateKeywords]
    ) -> Awaited: ...
    @overload
    def agenerate(
        self, prompt: Prompts, *, stream: Literal[False] = False, **settings: Unpack[GenerateKeywords]
    ) -> AwaitedBatch: ...
    @overload
    def agenerate(
        self, prompt: Prompt | Prompts, *, stream: Literal[True], **settings: Unpack[GenerateKeywords]
    ) -> AsyncStream: ...
    @overload
    def agenerate(
        self, prompt: Prompt | Prompts, *, stream: bool = False, **settings: Unpack[GenerateKeywords]
    ) -> Any: ...
    @with_keywords(GENERATE_SETTINGS)
    def agenerate(self, prompt: Any, *, stream: bool = False, **settings: Any) -> Any:
        """`generate` for `await`, or with `stream=True` for `async for`."""
        prepare = partial(self._prepare, prompt, settings, chat=False)
        return AsyncStream(prepare) if stream else acomplete(prepare)

    @overload
    def achat(
        self, messages: Conversation, *, stream: Literal[False] = False, **settings: Unpack[OneChatKeywords]
    ) -> Awaited: ...
    @overload
    def achat(
        self, messages: list[Request], *, stream: Literal[False] = False, **settings: Unpack[ChatKeywords]
    ) -> AwaitedBatch: ...
    @overload
    def achat(
        self, messages: Conversation | list[Request], *, stream: Literal[True], **settings: Unpack[ChatKeywords]
    ) -> AsyncStream: ...
    @overload
    def achat(
        self, messages: Conversation | list[Request], *, stream: bool = False, **settings: Unpack[ChatKeywords]
    ) -> Any: ...
    @with_keywords(CHAT_SETTINGS)
    def achat(self, messages: Any, *, stream: bool = False, **settings: Any) -> Any:
        """`chat` for `await`, or with `stream=True` for `async for`."""
        prepare = partial(self._prepare, messages, settings, chat=True)
        return AsyncStream(prepare) if stream else acomplete(prepare)

    @with_keywords(CLASSIFY_SETTINGS)
    def classify(self, texts: Texts, **settings: Unpack[ClassifyKeywords]) -> list[Classification]:
        """Run a classifier or a reward model, and give a `Classification` for each text.

        A text is a string, a list of messages, token ids, or a `Request` with settings of its own.
        """
        return self._core.classify(texts, settings)

    @with_keywords(EMBED_SETTINGS)
    def embed(self, texts: Texts, **settings: Unpack[EmbedKeywords]) -> Floats:
        """Give an array with a row of unit length for each text. The texts are as for `classify`."""
        return self._core.embed(texts, settings)

    @with_keywords(CLASSIFY_SETTINGS)
    async def aclassify(self, texts: Texts, **settings: Unpack[ClassifyKeywords]) -> list[Classification]:
        """`classify` for `await`."""
        call = await asyncio.to_thread(self._core.prepare_task, "classify", texts, settings)
        return classifications(call, await acomplete(lambda: call))

    @with_keywords(EMBED_SETTINGS)
    async def aembed(self, texts: Texts, **settings: Unpack[EmbedKeywords]) -> Floats:
        """`embed` for `await`."""
        hidden_size = self._core.model.modules.hidden_size
        call = await asyncio.to_thread(self._core.prepare_task, "embed", texts, settings)
        return embeddings(call, await acomplete(lambda: call), hidden_size)

    @with_keywords(CHAT_SETTINGS)
    def compare(self, prompt: Conversation, adapters: Sequence[Any], **settings: Unpack[ChatKeywords]) -> Comparison:
        """Chat with each of `adapters` in one batch, "base" being the base. The answers draw themselves side by side.

        Without `max_tokens` they stop at 512 new tokens.
        """
        requests = requests_to_compare(prompt, adapters, settings)
        return Comparison(self.chat(requests), requests[0].settings["max_tokens"])

    @with_keywords(EvaluationOptions.declared())
    def evaluate(
        self,
        data: Any,
        adapters: Any = None,
        metric: Any = None,
        *,
        tokenizer: Any = None,
        **options: Unpack[EvaluationKeywords],
    ) -> Report:
        """Score adapters and the base on a file, a list of rows, a DataFrame or a dataset. The report draws itself.

        `adapters` is a training folder, a source or a loaded name, or a list or a dict of them. By default, all that
        the engine has. Sources are read for this call alone. `tokenizer` is that of a live model.
        `metric(output, expected)` gives a number for each answer, where higher is better.
        """
        from lorakit.evaluation.plan import make_plan
        from lorakit.evaluation.run import evaluate

        core = self._core
        return evaluate(core, make_plan(data, metric, options), adapters, tokenizer)

    @with_keywords(CHAT_SETTINGS)
    def render(self, messages: Conversation, **settings: Unpack[ChatKeywords]) -> str:
        """The text that `chat` would send for one conversation with these settings."""
        return self._core.intake.render(messages, settings)

    def load_adapter(
        self,
        name: str,
        source: Any,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        draft: Any = None,
        tokenizer: Any = None,
    ) -> None:
        """Load from a path, a hub id, a Trainer or a PeftModel, replacing any adapter of that name.

        Running requests finish on the version that they began with. If loading fails, nothing changes.
        A model in memory is copied. `tokenizer` is the one that it trains with, which a Trainer brings itself.
        `draft` is an adapter of the draft model, to guess for this one.
        """
        self._core.load_adapter(name, source, revision=revision, subfolder=subfolder, draft=draft, tokenizer=tokenizer)

    def unload_adapter(self, name: str) -> None:
        """Its memory is freed when its last request ends. One from `adapter_dir` is read again on next use."""
        self._core.unload_adapter(name)

    @property
    def adapters(self) -> list[str]:
        """The names that requests can use: those loaded, and those in `adapter_dir` that fit the model."""
        return self._core.registry.names()

    def task_of(self, adapter: str | None) -> TaskName:
        """What an adapter is for, or with None the base: "generate", "classify" or "embed"."""
        return self._core.capabilities(adapter).main_task

    @property
    def model(self) -> str:
        """The base model's hub id or folder."""
        return self._core.model.name

    @property
    def default_adapter(self) -> str | None:
        """The adapter of calls that name none: one that was given in the model's place, while it is loaded."""
        return self._core.intake.default_adapter

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._core.model.chat_tokenizer.tokenizer

    def on(self, kind: str, callback: Callable[[Any], object]) -> Hook:
        """Call `callback` with each event of this kind, or of every kind for "*", until the handle is removed.

        Callbacks run between steps, on the thread that steps. That is the caller's for a lone blocking call.
        """
        return self._core.hooks.add(kind, callback)

    def trace(self, path: Source | None = None, *, text: bool = True, max_events: int = MAX_EVENTS) -> Recording:
        """Record events from now until the result is closed, and write them to `path` as they come.

        `text=False` leaves out prompts and answers, token ids included. Memory holds the newest `max_events`.
        """
        return self._core.trace(path, text=text, max_events=max_events)

    def stats(self) -> dict[str, Any]:
        """Counters and memory."""
        return self._core.stats()

    def clear_cache(self) -> None:
        """Forget every cached prefix and image."""
        self._core.clear_cache()

    @with_keywords(ServerOptions.declared())
    def serve(
        self, port: int = 8000, *, host: str = "127.0.0.1", **options: Unpack[ServerKeywords]
    ) -> BackgroundServer:
        """Serve HTTP in the background, until the result or the engine is closed. Port 0 takes a free one."""
        from lorakit.server.running import BackgroundServer

        self._servers.append(BackgroundServer(self._core, host, port, **options))
        return self._servers[-1]

    def close(self) -> None:
        """Cancel what is running, stop serving, and free everything. Closing twice is harmless."""
        self._open_core = None  # which holds the weights
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Engine({self.model!r})" if self._open_core else "Engine(closed)"

    def _repr_html_(self) -> str | None:
        from lorakit.display.engine import EngineView

        return EngineView(self.stats(), self.adapters).html() if self._open_core else None

    def __rich__(self) -> RenderableType:
        from lorakit.display.engine import EngineView

        return EngineView(self.stats(), self.adapters).rich() if self._open_core else repr(self)

    @property
    def _core(self) -> EngineCore:
        if self._open_core is None:
            raise ClosedError("This engine has been closed. Make a new one.")
        self._open_core.driver.fork_guard.check()
        return self._open_core

    def _prepare(self, prompt: object, settings: Mapping[str, Any], chat: bool) -> Call:
        return self._core.prepare(prompt, settings, chat=chat, owner=self)


def _shut_down(core: EngineCore, servers: list[BackgroundServer]) -> None:
    if core.driver.fork_guard.is_unusable:
        return  # closing would wait for threads that only the parent process has
    core.close()
    while servers:
        servers.pop().close()
