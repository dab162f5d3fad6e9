"""Answers from a running server, through OpenAI's routes."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import httpx2
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from lorakit.cli.repl.conversation import BASE, Messages, Settings
from lorakit.cli.repl.responder import Outcome, Pieces
from lorakit.cli.terminal import harmless
from lorakit.errors import LorakitError, first_line, suggestion

_SHORT_WAIT = httpx2.Timeout(10)
# An answer may wait long in a busy server's queue, and Ctrl-C ends the wait.
_ANSWER_WAIT = httpx2.Timeout(10, read=None)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class RemoteResponder:
    def __init__(self, url: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            # A proxy that the environment names could not reach this machine's own server.
            is_remote = httpx2.URL(self._url).host not in _LOOPBACK
            self._client = httpx2.Client(base_url=f"{self._url}/v1", timeout=_SHORT_WAIT, trust_env=is_remote)
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise LorakitError(f"{url!r} is not a URL such as http://127.0.0.1:8000: {first_line(error)}.") from None
        self.model = self._models()[0]

    def close(self) -> None:
        self._client.close()

    def adapters(self) -> list[str]:
        return self._models()[1:]

    def check(self, adapter: str) -> None:
        if adapter not in (names := self.adapters()):
            hint = suggestion(adapter, names) or " /adapter lists them."
            raise LorakitError(f"The server has no adapter named {adapter!r}.{hint}")

    @contextmanager
    def ask(self, messages: Messages, adapter: str | None, settings: Settings) -> Iterator[Pieces]:
        # The route's default temperature is 1, and a chat should answer as it does without --url.
        body = {"temperature": 0, **settings, "model": adapter or self.model, "messages": messages}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started = time.perf_counter()
        with ExitStack() as stack:
            with self._failures_explained():
                request = self._client.stream("POST", "/chat/completions", json=body, timeout=_ANSWER_WAIT)
                response = _accepted(stack.enter_context(request))
            yield self._pieces(response, started)

    def compare(self, messages: Messages, adapters: list[str | None], settings: Settings) -> RenderableType:
        with ExitStack() as stack:
            # All are submitted before any is read, so that they share the server's batches.
            streams = [stack.enter_context(self.ask(messages, adapter, settings)) for adapter in adapters]
            answers = [_cell(stream) for stream in streams]
        table = Table(expand=True)
        for adapter in adapters:
            table.add_column(Text(harmless(adapter or BASE)), ratio=1, overflow="fold")
        table.add_row(*answers)
        return table

    def explain(self, outcome: Outcome) -> str:
        return (
            f"{outcome}.\nThe server tells no more than that. "
            "For the causes, start it with --trace FILE and read that with `lorakit trace`."
        )

    def load(self, argument: str) -> str:
        self._refuse("load")

    def reload(self, name: str) -> None:
        self._refuse("reload")

    def unload(self, name: str) -> None:
        self._refuse("unload")

    def _refuse(self, action: str) -> NoReturn:
        raise LorakitError(f"/{action} does not work with --url: the server has no route to {action} an adapter.")

    def _models(self) -> list[str]:
        """The base, then its adapters."""
        with self._failures_explained():
            base, *adapters = (str(model["id"]) for model in _accepted(self._client.get("/models")).json()["data"])
        return [base, *adapters]

    def _pieces(self, response: httpx2.Response, started: float) -> Pieces:
        first_token_seconds, reason = None, None
        with self._failures_explained():
            for event in httpx2.EventSource(response):
                if event.data == "[DONE]":
                    break
                chunk, seconds = json.loads(event.data), time.perf_counter() - started
                if "error" in chunk:
                    raise LorakitError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    reason = choice["finish_reason"]
                    if text := choice["delta"].get("content"):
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
                    )
                    return
        raise LorakitError(f"The server at {self._url} broke off its answer.")

    @contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            raise LorakitError(f"No answer from {self._url}: {first_line(error)}. Is its server running?") from None
        except (ValueError, LookupError, TypeError):
            raise LorakitError(f"{self._url} does not answer as a lorakit server does. Check the address.") from None


def _accepted(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    try:
        message = json.loads(response.read())["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = None
    if message in (None, response.reason_phrase):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}."
    raise LorakitError(message)


def _cell(pieces: Pieces) -> Text:
    cell = Text()
    for piece in pieces:
        if isinstance(piece, str):
            cell.append(harmless(piece))
        elif piece.finish_reason == "length":
            cell.append(f"\nStopped at {piece.new_tokens} new tokens.", style="dim")
    return cell
