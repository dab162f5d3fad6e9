"""Answers from an engine in this process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType

from lorakit.cli.naming import parse_adapter
from lorakit.cli.opening import Opened
from lorakit.cli.repl.conversation import Messages, Settings
from lorakit.cli.repl.responder import Outcome, Pieces, Thought
from lorakit.results import Delta

if TYPE_CHECKING:
    from lorakit.tracing.trace import Trace


class LocalResponder:
    def __init__(self, opened: Opened, trace: Trace) -> None:
        self.model = opened.engine.model
        self._engine = opened.engine
        self._folder = opened.adapter_dir
        self._sources = dict(opened.sources)
        self._draft_sources = dict(opened.draft_sources)
        self._trace = trace

    def adapters(self) -> list[str]:
        return self._engine.adapters

    def generates(self, adapter: str) -> bool:
        return self._engine.task_of(adapter) == "generate"

    def check(self, adapter: str) -> None:
        self._engine.render("?", adapter=adapter)  # which loads it

    @contextmanager
    def ask(self, messages: Messages, adapter: str | None, settings: Settings) -> Iterator[Pieces]:
        with self._engine.chat(messages, adapter=adapter, stream=True, **settings) as stream:
            yield _pieces(stream)

    def compare(self, messages: Messages, adapters: list[str | None], settings: Settings) -> RenderableType:
        return self._engine.compare(messages, adapters=adapters, **settings)

    def render(self, messages: Messages, adapter: str | None, settings: Settings) -> str:
        return self._engine.render(messages, adapter=adapter, **settings)

    def explain(self, outcome: Outcome) -> str:
        return self._trace.explain(outcome.request_id)

    def load(self, argument: str) -> str:
        name, source = parse_adapter(argument, self._folder)
        self._engine.load_adapter(name, source)
        self._sources[name] = source
        self._draft_sources.pop(name, None)  # it was trained to guess for other weights
        return name

    def reload(self, name: str) -> None:
        # Not by unloading it, which would lose the working version if the files are half-written.
        self._engine.load_adapter(name, self._source_of(name), draft=self._draft_sources.get(name))

    def unload(self, name: str) -> None:
        self._engine.unload_adapter(name)
        self._sources.pop(name, None)

    def _source_of(self, name: str) -> str | Path:
        if name in self._sources:
            return self._sources[name]
        self._engine.task_of(name)  # which refuses a name that it does not know
        assert self._folder is not None  # where every other known name is from
        return self._folder / name


def _pieces(deltas: Iterable[Delta]) -> Pieces:
    for delta in deltas:
        if delta.reasoning:
            yield Thought(delta.reasoning)
        if delta.text:
            yield delta.text
        if done := delta.completion:
            yield Outcome(
                finish_reason=done.finish_reason,
                prompt_tokens=done.prompt_tokens,
                cached_tokens=done.cached_tokens,
                new_tokens=len(done.token_ids),
                first_token_seconds=done.first_token_seconds or 0.0,
                total_seconds=done.total_seconds,
                request_id=done.id,
            )
