"""An open engine: its parts, and everything that can be asked of them together."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorakit.backends.protocol import Floats
from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.events import TaskName
from lorakit.base.hooks import Hooks
from lorakit.base.options import Source
from lorakit.engine.intake.intake import Intake
from lorakit.engine.loop.driver import Driver
from lorakit.engine.loop.streams import Call, complete
from lorakit.engine.speculation.draft_adapters import DraftAdapters
from lorakit.engine.stats import gather_stats
from lorakit.engine.tasks.calls import classifications, embeddings
from lorakit.engine.tasks.intake import TaskIntake
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.lora.watcher import Watcher
from lorakit.models.loading import Model
from lorakit.results import Classification
from lorakit.tracing.recording import Recording
from lorakit.tracing.vocabulary import Vocabulary


@dataclass(eq=False)
class EngineCore:
    """`Engine`, the server and the commands all work on one of these. Whoever assembles it must close it."""

    model: Model
    registry: AdapterRegistry
    intake: Intake
    driver: Driver
    watcher: Watcher
    draft_adapters: DraftAdapters
    is_closed: bool = False

    @property
    def hooks(self) -> Hooks:
        return self.driver.stepper.hooks

    def prepare(
        self,
        prompt: object,
        settings: Mapping[str, Any],
        *,
        chat: bool,
        copies: int = 1,
        cancelled: threading.Event | None = None,
        owner: object = None,
    ) -> Call:
        """Check and tokenise a prompt or a batch, and submit nothing.

        Each prompt gets `copies` answers in a row, with consecutive seeds. Setting `cancelled` ends the work early
        with an error. The call keeps `owner` alive.
        """
        sequences, is_batch = self.intake.prepare(prompt, settings, chat, copies, cancelled or threading.Event())
        return Call(owner, self.driver, sequences, is_batch or copies > 1)

    def prepare_task(
        self,
        task: TaskName,
        texts: object,
        settings: Mapping[str, Any],
        *,
        most_tokens: int | None = None,
        cancelled: threading.Event | None = None,
        owner: object = None,
    ) -> Call:
        """`prepare`, for texts to classify or to embed. Several texts may have `most_tokens` together."""
        intake = TaskIntake(self.intake, task, self.model.modules.hidden_size, cancelled or threading.Event())
        return Call(owner, self.driver, intake.prepare(texts, settings, most_tokens), is_batch=True)

    def classify(self, texts: object, settings: Mapping[str, Any]) -> list[Classification]:
        call = self.prepare_task("classify", texts, settings)
        return classifications(call, complete(call))

    def embed(self, texts: object, settings: Mapping[str, Any]) -> Floats:
        call = self.prepare_task("embed", texts, settings)
        return embeddings(call, complete(call), self.model.modules.hidden_size)

    def capabilities(self, adapter: str | None) -> Capabilities:
        """What an adapter is for, or with None the base. Reads the adapter if need be."""
        if adapter is None or self.registry.means_base(adapter):
            return self.model.capabilities
        return self.registry.resolve(Checker(RequestError).text("adapter", adapter)).capabilities

    def load_adapter(
        self,
        name: str,
        source: object,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        draft: object = None,
        tokenizer: object = None,
    ) -> None:
        draft_version = None if draft is None else self.draft_adapters.read(name, draft)
        self.registry.load(name, source, revision, subfolder, tokenizer)
        self.draft_adapters.pair(name, draft_version)
        self.driver.flush()

    def reload_adapter(self, name: str) -> None:
        self.registry.reload(name)
        self.driver.flush()

    def unload_adapter(self, name: str) -> None:
        entry = self.registry.entries.get(name) if isinstance(name, str) else None
        self.registry.unload(name)
        if entry and not entry.from_directory:  # the directory's are read again when next asked for
            self.draft_adapters.pair(name, None)
        self.driver.flush()

    def trace(self, path: Source | None, *, text: bool, max_events: int, public: bool = False) -> Recording:
        """A `public` trace is for a server's clients, so its errors show no path."""
        vocabulary = Vocabulary(self.model.chat_tokenizer.tokenizer)
        return Recording(self.hooks, self.model.name, vocabulary, path, text, max_events, public)

    def stats(self) -> dict[str, Any]:
        return gather_stats(self.model, self.registry, self.intake.limits, self.driver.stepper)

    def clear_cache(self) -> None:
        self.driver.post(self.driver.stepper.clear_cache)

    def close(self) -> None:
        self.is_closed = True
        self.watcher.stop()
        self.driver.close()
        self.registry.clear()
