"""An OpenAI-compatible server, as the target of a load test."""

import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

import httpx2

from lorakit.cli.bench.load import Usage
from lorakit.cli.bench.workload import Call
from lorakit.cli.repl.conversation import BASE
from lorakit.cli.server_client import ServerClient
from lorakit.errors import LorakitError, first_line
from lorakit.server.listening import is_loopback

# An answer may wait long in a busy server's queue, but a run must end even if the server hangs.
_PATIENCE = httpx2.Timeout(30, read=600)


class ServerTarget:
    def __init__(self, url: str, key: str | None, model: str | None, chat: bool, settings: dict[str, Any]) -> None:
        with closing(ServerClient(url, key, None)) as server:
            self.url, self.model = server.url, model or server.models()[0]
        self._chat = chat
        self._settings = settings | {"stream": True, "stream_options": {"include_usage": True}}
        self._client = httpx2.AsyncClient(
            base_url=f"{self.url}/v1",
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_PATIENCE,
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),  # the load sets its own bound
            trust_env=not is_loopback(httpx2.URL(self.url).host),
        )

    async def send(self, call: Call, on_tokens: Callable[[], None]) -> Usage:
        model = self.model if call.adapter == BASE else call.adapter
        body = self._settings | {"model": model, "max_tokens": call.max_tokens}
        body |= {"messages": [{"role": "user", "content": call.prompt}]} if self._chat else {"prompt": call.prompt}
        route = "/chat/completions" if self._chat else "/completions"
        try:
            async with self._client.stream("POST", route, json=body) as response:
                if not response.is_success:
                    raise LorakitError(f"Status {response.status_code}: {_complaint(await response.aread())}")
                return await _read_answer(response, on_tokens)
        except httpx2.HTTPError as error:
            raise LorakitError(f"No answer from {self.url}: {first_line(error)}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise LorakitError(f"{self.url} does not stream as OpenAI's API does.") from None

    async def aclose(self) -> None:
        await self._client.aclose()


async def _read_answer(response: httpx2.Response, on_tokens: Callable[[], None]) -> Usage:
    usage, finished = Usage(), False
    async for event in httpx2.EventSource(response):
        if event.data in ("[DONE]", ""):
            continue  # to the end of the body, so that the connection can be used again
        chunk = json.loads(event.data)
        if chunk.get("error"):
            raise LorakitError(_complaint(event.data))
        for choice in chunk.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            # Some servers send the role at once, long before any token.
            if choice.get("text") or any(value for key, value in (choice.get("delta") or {}).items() if key != "role"):
                on_tokens()
        if told := chunk.get("usage"):
            cached = (told.get("prompt_tokens_details") or {}).get("cached_tokens")
            counts = told.get("prompt_tokens"), cached, told.get("completion_tokens")
            usage = Usage(*(None if count is None else int(count) for count in counts))
    if not finished:
        raise LorakitError("The server broke off its answer.")
    return usage


def _complaint(body: bytes | str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return " ".join((body.decode(errors="replace") if isinstance(body, bytes) else body).split())[:300]
