"""Which syntax of calls a chat template uses."""

from contextlib import suppress
from typing import Any

from lorakit.base.errors import RequestError
from lorakit.text.parsers.hermes import Hermes
from lorakit.text.parsers.llama3 import Llama3
from lorakit.text.parsers.protocol import CallSyntax
from lorakit.text.templates import apply_template
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import ToolSet

_SYNTAXES: tuple[CallSyntax, ...] = (Hermes(), Llama3())

_PROBE_CALL = {"id": "probe0001", "type": "function", "function": {"name": "f", "arguments": {"probe": 1}}}
_PROBE: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "tool_call_id": "probe0001", "name": "f", "content": "Done"},
]


def detect_syntax(chat_tokenizer: ChatTokenizer, tool_set: ToolSet) -> CallSyntax:
    """Goes by what the template makes of a call, since its source and the model's name can mislead."""
    prompt = ""
    with suppress(RequestError):  # its complaint would be about messages that the user never sent
        prompt = apply_template(chat_tokenizer, _PROBE, tool_set.definitions[:1])
    for syntax in _SYNTAXES:
        if syntax.signature.search(prompt):
            return syntax
    raise RequestError(
        "This chat template writes calls of tools in neither the Hermes format nor Llama 3's, "
        "so they cannot be read. Leave out tools, or ask for the arguments with json_schema."
    )
