"""Reads a call that is written as a JSON object, with its keys in any order."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from lorakit.text.parsers.protocol import ToolCall

_DECODER = json.JSONDecoder(parse_int=str)  # Python refuses to convert very long integers
_FIRST_KEY = re.compile(r'\s*\{\s*"(\w+)"\s*:\s*')
_NEXT_KEY = re.compile(r'\s*,\s*"(\w+)"\s*:\s*')
_CLOSE = re.compile(r"\s*\}")


@dataclass
class CallObject:
    members: dict[str, str] = field(default_factory=dict)  # the JSON text of each value that is complete
    end: int | None = None  # the place after its closing brace, if that has been written

    def call(self, arguments_key: str) -> ToolCall | None:
        """The call, as soon as both its name and its arguments are complete."""
        name = self.members.get("name", "")
        arguments = self.members.get(arguments_key, "")
        if name.startswith('"') and arguments.startswith("{"):
            return ToolCall(json.loads(name), arguments)
        return None


def read_call_object(text: str) -> CallObject:
    """As much as has been written of the object with which `text` starts."""
    found = CallObject()
    key = _FIRST_KEY.match(text)
    with suppress(ValueError, RecursionError):  # the value is not complete
        while key:
            _, end = _DECODER.raw_decode(text, key.end())
            found.members[key[1]] = text[key.end() : end]
            if close := _CLOSE.match(text, end):
                found.end = close.end()
            key = _NEXT_KEY.match(text, end)
    return found
