"""<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>, as Phi-4-mini writes it."""

import json
from typing import Any

from lorakit.text.messages import Message
from lorakit.text.parsers.history import with_system_message
from lorakit.text.parsers.json_call import JsonBlocks


class Phi4Mini(JsonBlocks):
    name = "Phi-4-mini"
    openings = ("<|tool_call|>",)
    closing = "<|/tool_call|>"
    markup_tokens = (*openings, closing)

    def is_meant_by(self, prompts: str, model_width: int) -> bool:
        return "<|/tool|>" in prompts or self.closing in prompts

    def show_tools(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Its template reads them from the system message, as text."""
        system, *rest = with_system_message(messages)
        functions = [tool["function"] for tool in tools]
        return [system | {"tools": json.dumps(functions, ensure_ascii=False)}, *rest]
