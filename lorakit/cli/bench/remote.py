"""An OpenAI-compatible server, as the target of a load test."""

import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

import httpx2

from lorakit.base.errors import LorakitError, first_line
from lorakit.cli.bench.load import Usage
from lorakit.cli.bench.workload import Call
from lorakit.cli.flags import Flags
from lorakit.cli.naming import adapter_named
from lorakit.cli.server_client import ServerClient, error_message
from lorakit.display.wording import BASE

# An answer may wait long in a busy server's queue, but a run must end even if the server hangs.
_TIMEOUT = httpx2.Timeout(30, read=600)


class ServerTarget:
    def __init__(self, url: str, key: str | None, flags: Flags, chat: bool, settings: dict[str, Any]) -> None:
        with closing(ServerClient(url, key, None)) as server:
            models = _models(server, is_needed="model" not in flags)
        self.model: str = flags["model"] if "model" in flags else models[0]
        self.url: str | None = server.url
        self.named_adapters: list[str] = flags.get("adapter", [])
        self._known = [*(name for name in self.named_adapters if name != BASE), *models[1:]]
        self._chat = chat
        self._settings = settings | {"stream": True, "stream_options": {"include_usage": True}}
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=1)  # the load sets its own bound
        self._client = httpx2.AsyncClient(**server.connection, timeout=_TIMEOUT, limits=limits)

    async def send(self, call: Call, on_tokens: Callable[[], None]) -> Usage:
        model = adapter_named(call.adapter, self._known) or self.model
        body = self._settings | {"model": model, "max_tokens": call.max_tokens}
        if self._chat:
            route = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": call.prompt}]
        else:
            route = "/v1/completions"
            body["prompt"] = call.prompt
        try:
            async with self._client.stream("POST", route, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise LorakitError(f"Status {response.status_code}: {_complaint(response.text)}")
                return await _read_answer(response, on_tokens)
        except httpx2.HTTPError as error:
            raise LorakitError(f"No answer from {self.url}: {first_line(error)}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise LorakitError(f"{self.url} does not stream as OpenAI's API does.") from None

    async def aclose(self) -> None:
        await self._client.aclose()


def _models(server: ServerClient, is_needed: bool) -> list[str]:
    try:
        return server.models()
    except LorakitError as error:
        if not is_needed:
            return []
        raise LorakitError(error, " If it lists no models, name one with --model.") from None


async def _read_answer(response: httpx2.Response, on_tokens: Callable[[], None]) -> Usage:
    usage = Usage()
    finished = False
    async for event in httpx2.EventSource(response):
        if event.data in ("[DONE]", ""):
            continue  # to the end of the body, so that the connection can be used again
        chunk = json.loads(event.data)
        if chunk.get("error"):
            raise LorakitError(_complaint(event.data))
        for choice in chunk.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            if _has_tokens(choice):
                on_tokens()
        if chunk.get("usage"):
            usage = _usage_of(chunk["usage"])
    if not finished:
        raise LorakitError("The server broke off its answer.")
    return usage


def _has_tokens(choice: dict[str, Any]) -> bool:
    """Some servers send the role at once, long before any token."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for key, value in delta.items() if key != "role")


def _usage_of(reported: dict[str, Any]) -> Usage:
    details = reported.get("prompt_tokens_details") or {}
    return Usage(
        prompt_tokens=_count(reported.get("prompt_tokens")),
        cached_tokens=_count(details.get("cached_tokens")),
        new_tokens=_count(reported.get("completion_tokens")),
    )


def _count(value: Any) -> int | None:
    return None if value is None else int(value)


def _complaint(body: str) -> str:
    message = error_message(body) or body
    return " ".join(message.split())[:300]
