"""Mistral's two syntaxes. Its templates insist on ids of nine letters or digits.

An id that the model writes is not used: it may repeat one, and may write it after the arguments,
when the call has long been announced.
"""

import re
from collections.abc import Mapping

from lorakit.text.grammars.lark import literal
from lorakit.text.parsers.blocks import BlockSyntax
from lorakit.text.parsers.json_call import CALL_ID, JsonBlocks, read_json_call
from lorakit.text.parsers.scanner import Reading, Scanner
from lorakit.text.parsers.syntax import read_name
from lorakit.text.tools import ToolSet

_ID = re.compile(r"[\w-]*", re.ASCII)


class MistralList(JsonBlocks):
    """[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a1b2c3d4e"}], up to Small 3.1."""

    name = "Mistral"
    openings = ("[TOOL_CALLS]",)
    markup_tokens = openings
    has_ids = True
    has_short_ids = True


class Mistral(BlockSyntax):
    """[TOOL_CALLS]f[ARGS]{} for each call. Small 3.2 has [CALL_ID]a1b2c3d4e after the name."""

    name = "Mistral"
    openings = ("[TOOL_CALLS]",)
    markup_tokens = (*openings, "[CALL_ID]", "[ARGS]")
    has_short_ids = True

    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        calls = [f"{literal(name)} after_name {rule}" for name, rule in arguments.items()]
        return f"""MARGIN? ({" | ".join(calls)})
            after_name: ("[CALL_ID]" {CALL_ID})? "[ARGS]" MARGIN?
        """

    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.skip_space()
        name = yield from read_name(scanner, tool_set)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(_ID)
        yield from scanner.expect("[ARGS]")
        yield from read_json_call(scanner, name)
