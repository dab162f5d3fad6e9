"""Answers from a running server, through OpenAI's routes."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import httpx2
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from lorakit.base.errors import LorakitError, suggestion
from lorakit.cli.naming import parse_adapter
from lorakit.cli.repl.conversation import Messages, Settings
from lorakit.cli.repl.responder import Outcome, Pieces, Thought
from lorakit.cli.server_client import ServerClient
from lorakit.cli.terminal import harmless
from lorakit.display.wording import adapter_label


class RemoteResponder:
    def __init__(self, server: ServerClient) -> None:
        self._server = server
        self.model = server.models()[0]

    def adapters(self) -> list[str]:
        return self._server.models()[1:]

    def generates(self, adapter: str) -> bool:
        return self._server.task_of(adapter) in (None, "generate")

    def check(self, adapter: str) -> None:
        names = self.adapters()
        if adapter not in names:
            hint = suggestion(adapter, names) or " /adapter lists them."
            raise LorakitError(f"The server has no adapter named {adapter!r}.{hint}")
        if not self.generates(adapter):
            raise LorakitError(f"The adapter {adapter!r} can only {self._server.task_of(adapter)}, so it cannot chat.")

    @contextmanager
    def ask(self, messages: Messages, adapter: str | None, settings: Settings) -> Iterator[Pieces]:
        # The route's default temperature is 1, and a chat should answer as it does without --url.
        body = {"temperature": 0, **settings, "model": adapter or self.model, "messages": messages}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started = time.perf_counter()
        with self._server.chat(body) as response:
            yield self._pieces(response, started)

    def compare(self, messages: Messages, adapters: list[str | None], settings: Settings) -> RenderableType:
        with ExitStack() as stack:
            # All are submitted before any is read, so that they share the server's batches.
            streams = [stack.enter_context(self.ask(messages, adapter, settings)) for adapter in adapters]
            answers = [_cell(stream) for stream in streams]
        table = Table(expand=True)
        for adapter in adapters:
            table.add_column(Text(harmless(adapter_label(adapter))), ratio=1, overflow="fold")
        table.add_row(*answers)
        return table

    def render(self, messages: Messages, adapter: str | None, settings: Settings) -> str:
        """A server tells the prompt only with an answer, so it is asked for the shortest."""
        body = {**settings, "model": adapter or self.model, "messages": messages}
        body |= {"max_tokens": 1, "min_tokens": 0, "return_prompt_text": True}
        with self._server.chat(body) as response, self._server.failures_explained():
            return str(json.loads(response.read())["prompt_text"])

    def explain(self, outcome: Outcome) -> str:
        try:
            return self._server.explain(outcome.request_id)
        except LorakitError as error:
            return f"{outcome}.\nThe server tells no more than that. {error}"

    def load(self, argument: str) -> str:
        name, source = parse_adapter(argument, None)
        self._server.load(name, source)
        return name

    def reload(self, name: str) -> None:
        self._server.load(name, None)

    def unload(self, name: str) -> None:
        self._server.unload(name)

    def _pieces(self, response: httpx2.Response, started: float) -> Pieces:
        first_token_seconds = None
        reason = None
        with self._server.failures_explained():
            for event in httpx2.EventSource(response):
                if event.data == "[DONE]":
                    break
                chunk = json.loads(event.data)
                seconds = time.perf_counter() - started
                if "error" in chunk:
                    raise LorakitError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    reason = choice["finish_reason"]
                    delta = choice["delta"]
                    if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                        first_token_seconds = first_token_seconds or seconds
                        yield Thought(thought)
                    if text := delta.get("content"):
                        first_token_seconds = first_token_seconds or seconds
                        yield text
                if usage := chunk.get("usage"):
                    yield Outcome(
                        finish_reason=str(reason),
                        prompt_tokens=usage["prompt_tokens"],
                        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
                        new_tokens=usage["completion_tokens"],
                        first_token_seconds=first_token_seconds or seconds,
                        total_seconds=seconds,
                        request_id=chunk["id"],
                    )
                    return
        raise LorakitError(f"The server at {self._server.url} broke off its answer.")


def _cell(pieces: Pieces) -> Text:
    cell = Text()
    gap = ""
    for piece in pieces:
        if isinstance(piece, Thought):
            cell.append(harmless(piece.text), style="dim")
            gap = "\n\n"
        elif isinstance(piece, str):
            cell.append(gap + harmless(piece))
            gap = ""
        elif piece.finish_reason == "length":
            cell.append(f"\nStopped at {piece.new_tokens} new tokens.", style="dim")
    return cell
