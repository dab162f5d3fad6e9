"""An engine in this process, as the target of a load test."""

from collections.abc import Callable
from typing import Any

from lorakit.base.errors import ClosedError
from lorakit.cli.bench.load import Usage
from lorakit.cli.bench.workload import Call
from lorakit.cli.naming import adapter_named
from lorakit.cli.opening import Opened


class EngineTarget:
    url: str | None = None

    def __init__(self, opened: Opened, chat: bool, settings: dict[str, Any]) -> None:
        engine = opened.engine
        self.model = engine.model
        self.named_adapters = opened.names
        self._engine = engine
        self._known = engine.adapters
        self._ask = engine.achat if chat else engine.agenerate
        self._settings = settings

    async def send(self, call: Call, on_tokens: Callable[[], None]) -> Usage:
        adapter = None if call.adapter == self.model else adapter_named(call.adapter, self._known)
        settings: dict[str, Any] = self._settings | {"adapter": adapter, "max_tokens": call.max_tokens}
        async with self._ask(call.prompt, stream=True, **settings) as stream:
            async for delta in stream:
                on_tokens()
                done = delta.completion
                if done and done.finish_reason != "cancelled":
                    return Usage(done.prompt_tokens, done.cached_tokens, len(done.token_ids))
        raise ClosedError("The request was cancelled.")

    async def aclose(self) -> None:
        self._engine.close()
