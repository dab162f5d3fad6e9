"""Tags for the function and for each parameter, as Qwen 3.5, Qwen3-Coder and Nemotron 3 write them.

<tool_call>
<function=f>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from collections.abc import Mapping

from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.tag_notation import TagNotation, Tags
from lorakit.text.parsers.blocks import BlockSyntax
from lorakit.text.parsers.scanner import Reading, Scanner
from lorakit.text.parsers.syntax import read_name
from lorakit.text.parsers.tagged_call import read_tagged_call
from lorakit.text.tools import ToolSet

_TAGS = Tags(
    before_key="<parameter=",
    key=r"[^>\n]",
    after_key=(">\n",),
    after_value=("\n</parameter>", "</parameter>\n"),  # in the middle of a line, it is text
    after_arguments="</function>",
)


class QwenXml(BlockSyntax):
    name = "Qwen 3.5 and Qwen3-Coder"
    openings = ("<tool_call>",)
    markup_tokens = (*openings, "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>")
    notation = TagNotation(_TAGS)

    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        calls = [f"{literal(name + '>')} {rule}" for name, rule in arguments.items()]
        return f'MARGIN? "<function=" ({" | ".join(calls)}) MARGIN? "</tool_call>"'

    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.expect("<function=")
        name = yield from read_name(scanner, tool_set)
        yield from scanner.expect(">")
        yield from read_tagged_call(scanner, tool_set, name, _TAGS)
        yield from scanner.close("</tool_call>")
