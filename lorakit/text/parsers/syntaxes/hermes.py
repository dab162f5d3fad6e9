"""<tool_call>{"name": "f", "arguments": {}}</tool_call>, as Hermes, Qwen 2.5 and 3, and Granite 4 write it."""

import re

from lorakit.text.parsers.json_call import JsonBlocks

HERMES_CALL = re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"')


class Hermes(JsonBlocks):
    name = "Hermes"
    openings = ("<tool_call>",)
    closing = "</tool_call>"
    markup_tokens = (*openings, closing)
    holds_list = False
