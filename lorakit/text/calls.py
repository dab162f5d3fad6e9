"""Gathers the calls of one answer, and gives them in OpenAI's shapes: whole, or as streamed pieces."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from lorakit.text.parsers.protocol import BrokenCall, MoreArguments, ToolCall

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass
class _Call:
    name: str
    arguments: list[str]
    is_announced: bool = False
    pieces_taken: int = 0
    is_broken: bool = False


class CallLog:
    def __init__(self, has_short_ids: bool) -> None:
        self._has_short_ids = has_short_ids
        self._calls: list[_Call] = []

        # Only the latest call can grow, so those before this one have been taken in full.
        self._first_open = 0

    def add(self, part: ToolCall | MoreArguments | BrokenCall) -> None:
        if isinstance(part, ToolCall):
            self._calls.append(_Call(part.name, [part.arguments]))
        elif isinstance(part, BrokenCall):
            self._calls[-1].is_broken = True
        else:
            self._calls[-1].arguments.append(part.text)

    def take(self, answer_id: str) -> list[dict[str, Any]]:
        """The pieces since this was last asked for. A call's first piece has no arguments yet."""
        pieces = []
        for index in range(self._first_open, len(self._calls)):
            call = self._calls[index]
            if call.is_broken and not call.is_announced:
                continue
            if not call.is_announced:
                call.is_announced = True
                pieces.append({"index": index, **self._shaped(answer_id, index, "")})
            if arguments := "".join(call.arguments[call.pieces_taken :]):
                pieces.append({"index": index, "function": {"arguments": arguments}})
            call.pieces_taken = len(call.arguments)
            self._first_open = index
        return pieces

    def whole(self, answer_id: str) -> list[dict[str, Any]]:
        """A caller may run any of these, so a broken call is not among them."""
        return [
            self._shaped(answer_id, index, "".join(call.arguments))
            for index, call in enumerate(self._calls)
            if not call.is_broken
        ]

    def _shaped(self, answer_id: str, index: int, arguments: str) -> dict[str, Any]:
        call_id = f"call_{answer_id}{index}"
        if self._has_short_ids:
            call_id = short_id(call_id)
        function = {"name": self._calls[index].name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}


def short_id(call_id: object) -> str:
    """Nine letters or digits. The same id always gives the same, which keeps the prefix cache warm."""
    if isinstance(call_id, str) and _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
