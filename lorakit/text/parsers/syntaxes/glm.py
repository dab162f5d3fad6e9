"""<tool_call>f<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>, as GLM 4.5 and later write it."""

from collections.abc import Mapping

from lorakit.text.grammars.lark import literal
from lorakit.text.grammars.tag_notation import TagNotation, Tags
from lorakit.text.parsers.blocks import BlockSyntax
from lorakit.text.parsers.scanner import Reading, Scanner
from lorakit.text.parsers.syntax import read_name
from lorakit.text.parsers.tagged_call import read_tagged_call
from lorakit.text.tools import ToolSet

_TAGS = Tags(
    before_key="<arg_key>",
    key="[^<]",
    after_key=("</arg_key>", "<arg_value>"),
    after_value=("</arg_value>",),
    after_arguments="</tool_call>",
)


class Glm(BlockSyntax):
    name = "GLM"
    openings = ("<tool_call>",)
    markup_tokens = (*openings, _TAGS.before_key, *_TAGS.after_key, *_TAGS.after_value, _TAGS.after_arguments)
    notation = TagNotation(_TAGS)

    def block_rule(self, arguments: Mapping[str, str], parallel_calls: bool) -> str:
        calls = [f"{literal(name)} {rule}" for name, rule in arguments.items()]
        return f"MARGIN? ({' | '.join(calls)})"

    def read_block(self, scanner: Scanner, tool_set: ToolSet) -> Reading[None]:
        yield from scanner.skip_space()
        name = yield from read_name(scanner, tool_set)
        yield from read_tagged_call(scanner, tool_set, name, _TAGS)
