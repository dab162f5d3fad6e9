"""Whether an engine can make progress."""

import asyncio

from lorakit.engine.driver import BROKEN
from lorakit.engine.engine import Engine, parts_of
from lorakit.errors import GenerationError
from lorakit.events import DecodeEvent, Event, FinishEvent, PrefillEvent

_PROBE_SECONDS = 2
_STUCK_SECONDS = 120


class Health:
    def __init__(self) -> None:
        self._is_suspect = False  # an answer has failed, and no step has worked since

    def observe(self, event: Event) -> None:
        match event:
            case DecodeEvent() | PrefillEvent():
                self._is_suspect = False
            case FinishEvent(finish_reason="error"):
                self._is_suspect = True

    async def problem(self, engine: Engine) -> str | None:
        driver = parts_of(engine).driver
        if driver.is_broken:
            return BROKEN
        if driver.turn_seconds > _STUCK_SECONDS:
            return f"The engine has been in one step for {driver.turn_seconds:.0f} seconds."
        if self._is_suspect:  # only another request can tell whether the fault was the engine's
            try:
                await asyncio.wait_for(engine.agenerate([0], adapter=None, max_tokens=1), _PROBE_SECONDS)
            except GenerationError:
                return "The engine's steps are failing. The server's log says why."
            except TimeoutError:  # it is busy
                pass
        return None
