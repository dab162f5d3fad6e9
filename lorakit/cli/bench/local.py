"""An engine in this process, as the target of a load test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lorakit.cli.bench.load import Usage
from lorakit.cli.bench.workload import Call
from lorakit.cli.repl.conversation import BASE
from lorakit.errors import ClosedError

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine


@dataclass(frozen=True)
class EngineTarget:
    engine: Engine
    chat: bool
    settings: dict[str, Any]

    async def send(self, call: Call, on_tokens: Callable[[], None]) -> Usage:
        ask = self.engine.achat if self.chat else self.engine.agenerate
        adapter = None if call.adapter in (BASE, self.engine.model) else call.adapter
        async with ask(
            call.prompt, stream=True, adapter=adapter, max_tokens=call.max_tokens, **self.settings
        ) as stream:
            async for delta in stream:
                on_tokens()
                if (done := delta.completion) and done.finish_reason != "cancelled":
                    return Usage(done.prompt_tokens, done.cached_tokens, len(done.token_ids))
        raise ClosedError("The request was cancelled.")

    async def aclose(self) -> None:
        self.engine.close()
