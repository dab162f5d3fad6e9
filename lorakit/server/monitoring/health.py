"""Whether an engine can make progress."""

import asyncio
from functools import partial

from lorakit.base.errors import GenerationError
from lorakit.base.events import DecodeEvent, Event, FinishEvent, PrefillEvent
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.driver import BROKEN
from lorakit.engine.loop.streams import Call, acomplete

_PROBE_SECONDS = 0.75  # Kubernetes waits a second for /health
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

    async def problem(self, core: EngineCore) -> str | None:
        driver = core.driver
        if driver.is_broken:
            return BROKEN
        if driver.turn_seconds > _STUCK_SECONDS:
            return f"The engine has been in one step for {driver.turn_seconds:.0f} seconds."
        if self._is_suspect and await _fails_a_probe(core):
            return "The engine's steps are failing. The server's log says why."
        return None


async def _fails_a_probe(core: EngineCore) -> bool:
    """Only another request can tell whether a failure was the engine's or its request's."""
    try:
        answer = await asyncio.wait_for(acomplete(partial(_prepare_probe, core)), _PROBE_SECONDS)
    except GenerationError:
        return True
    except TimeoutError:  # it is busy
        return False
    return isinstance(answer, list) and answer[0].error is not None  # a batch keeps its failures


def _prepare_probe(core: EngineCore) -> Call:
    task = core.model.capabilities.main_task
    if task == "generate":
        return core.prepare([0], {"adapter": None, "max_tokens": 1}, chat=False)
    settings = {"pooling": "last"} if task == "embed" else {}  # its files may name a pooling that is refused
    return core.prepare_task(task, [0], {"adapter": None, **settings})
