"""<|tool_call|>[{"name": "f", "arguments": {}}], as Granite 3 writes it. Granite 4 writes Hermes' syntax."""

from lorakit.text.parsers.json_call import JsonBlocks

_LIST_OF_TOOLS = ("<|start_of_role|>tools<|end_of_role|>", "<|start_of_role|>available_tools<|end_of_role|>")


class Granite(JsonBlocks):
    name = "Granite 3"
    # Its template asks for the first, and Granite 3.1 may write the second.
    openings = ("<|tool_call|>", "<tool_call>")
    markup_tokens = openings

    def is_meant_by(self, prompts: str, model_width: int) -> bool:
        return any(marker in prompts for marker in (*_LIST_OF_TOOLS, "<|tool_call|>"))
