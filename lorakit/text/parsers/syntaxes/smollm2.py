"""<tool_call>[{"name": "f", "arguments": {}}]</tool_call>, as SmolLM2-1.7B-Instruct writes it.

Its template knows nothing of tools. The model was trained on a system message that lists them.
"""

import json
from itertools import groupby
from typing import Any

from lorakit.base.dataset_fields import text_of
from lorakit.text.messages import Message
from lorakit.text.parsers.history import with_system_message, with_text
from lorakit.text.parsers.json_call import JsonBlocks

_OWN_PROMPT = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM"
# The smaller models have the same template, and were not trained to call.
_WIDTH_OF_CALLER = 2048
# With less than this, the model calls a tool whatever it is asked.
_INSTRUCTIONS = """You are an expert at calling functions. You get a question and some functions.
If none of the functions is of use for the question, point that out and do not call any.
If the question lacks an argument that a function needs, point that out too.

These are your tools:
<tools>TOOLS</tools>

Your output MUST be in the format below, with NO other text. If no call is needed, leave the list empty: '[]'.
<tool_call>[
{"name": "function_name", "arguments": {"first": "value", "second": "value"}},
...
]</tool_call>"""
# It knows no role for results, and unless it is asked for words it makes the same call again.
_AFTER_RESULTS = "If that answers my question, give me the answer in plain words."


class SmolLM2(JsonBlocks):
    name = "SmolLM2"
    openings = ("<tool_call>",)
    closing = "</tool_call>"
    markup_tokens = (*openings, closing)

    def __init__(self) -> None:
        self.empty_block = self.around()  # it was trained to say so that no tool is needed

    def is_meant_by(self, prompts: str, model_width: int) -> bool:
        if "<tool_call>[" in prompts:
            return True
        return _OWN_PROMPT in prompts and model_width == _WIDTH_OF_CALLER

    def show_tools(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        system, *rest = with_system_message(_with_results_from_user(messages))
        instructions = _INSTRUCTIONS.replace("TOOLS", json.dumps(tools, ensure_ascii=False))
        return [with_text(system, instructions, separator="\n\n"), *rest]


def _with_results_from_user(messages: list[Message]) -> list[Message]:
    fitted: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if not are_results:
            fitted += run
            continue
        results = "".join(f"Result: {text_of(result)}\n" for result in run)
        fitted.append({"role": "user", "content": f"{results}\n{_AFTER_RESULTS}"})
    return fitted
