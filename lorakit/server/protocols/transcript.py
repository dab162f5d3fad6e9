"""Builds a chat's messages from the flat lists of items and blocks that the newer APIs send."""

import math
from dataclasses import dataclass, field
from itertools import groupby

from lorakit.server.service.protocol import Json


@dataclass(frozen=True)
class Image:
    url: str


Part = str | Image


@dataclass
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    about_result: Json = field(default_factory=dict)  # the call that a tool's turn answers
    call_number: float = math.inf  # of that call, if the conversation has it

    def as_message(self) -> Json:
        message = {"role": self.role, "content": _content(self.parts), **self.about_result}
        if self.thoughts:
            message["reasoning_content"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Transcript:
    """Whatever one role adds in a row makes one turn, since many templates need the roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._call_count = 0
        self._calls_by_id: dict[str, tuple[int, str]] = {}  # each call's number, and its tool's name

    def add_content(self, role: str, parts: list[Part]) -> None:
        if role in ("system", "developer"):
            # Agents send instructions in mid-conversation too, where many templates refuse or drop them.
            is_opening = not self._turns or self._turns[-1].role == "system"
            role = "system" if is_opening else "user"
        self._turn_of(role).parts += parts

    def add_thought(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        self._calls_by_id[call_id] = self._call_count, name
        self._call_count += 1
        function = {"name": name, "arguments": arguments}
        self._turn_of("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        turn = _Turn("tool", parts, about_result={"tool_call_id": call_id})
        if call_id in self._calls_by_id:  # some templates write the tool's name
            turn.call_number, turn.about_result["name"] = self._calls_by_id[call_id]
        self._turns.append(turn)

    def messages(self) -> list[Json]:
        """Results come in the order of their calls. Most templates write no ids, so a model has only that to go by."""
        runs = groupby(self._turns, key=lambda turn: turn.role)
        return [turn.as_message() for _, run in runs for turn in sorted(run, key=lambda turn: turn.call_number)]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """In the shape of chat completions, with only what was given, since a template writes it all into the prompt."""
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _content(parts: list[Part]) -> str | list[Json]:
    content: list[Json] = []
    for kind, run in groupby(parts, key=type):
        if kind is Image:
            content += [_image_part(part) for part in run if isinstance(part, Image)]
        else:
            content.append({"type": "text", "text": "\n".join(map(str, run))})
    match content:
        case []:
            return ""
        case [{"text": str(text)}]:
            return text
    return content


def _image_part(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": image.url}}
