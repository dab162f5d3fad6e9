"""Which syntax of calls a chat template uses, and what it needs to be shown tools and calls.

This goes by what the template writes, since its source and the model's name can mislead.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from lorakit.base.errors import RequestError
from lorakit.text import probes
from lorakit.text.parsers.protocol import MoreArguments, ToolCall
from lorakit.text.parsers.syntax import CallSyntax
from lorakit.text.parsers.syntaxes.gemma4 import Gemma4
from lorakit.text.parsers.syntaxes.glm import Glm
from lorakit.text.parsers.syntaxes.gpt_oss import GptOss
from lorakit.text.parsers.syntaxes.granite import Granite
from lorakit.text.parsers.syntaxes.hermes import HERMES_CALL, Hermes
from lorakit.text.parsers.syntaxes.lfm2 import Lfm2
from lorakit.text.parsers.syntaxes.llama3 import Llama3
from lorakit.text.parsers.syntaxes.mistral import Mistral, MistralList
from lorakit.text.parsers.syntaxes.phi4 import Phi4Mini
from lorakit.text.parsers.syntaxes.qwen_xml import QwenXml
from lorakit.text.parsers.syntaxes.smollm2 import SmolLM2
from lorakit.text.parsers.syntaxes.smollm3 import SmolLM3
from lorakit.text.templates import ChatTemplate, choose_template
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import ToolSet, parse_tool_set

# The first that fits is taken. Granite's has no closing, so it comes after those that open alike.
SYNTAXES: tuple[CallSyntax, ...] = (
    Hermes(),
    Llama3(),
    QwenXml(),
    Glm(),
    Mistral(),
    MistralList(),
    Gemma4(),
    GptOss(),
    Lfm2(),
    SmolLM2(),
    SmolLM3(),
    Phi4Mini(),
    Granite(),
)

_WORDS = "Two words"
_ARGUMENTS = {"probe_text": _WORDS, "probe_count": 7}
_PROPERTIES = {
    "probe_text": {"type": "string", "description": probes.TEXT},
    "probe_count": {"type": "integer", "description": probes.TEXT},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_FUNCTION = {"name": "probe", "description": probes.TEXT, "parameters": _PARAMETERS}
_TOOLS: list[dict[str, Any]] = [{"type": "function", "function": _FUNCTION}]
_UNCLOSED_MARKER = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_QUESTION = probes.message("user")


@dataclass(frozen=True)
class ToolUse:
    syntax: CallSyntax | None  # None if it is not known
    writes_calls: bool
    reads_tools: bool
    needs_whole_tools: bool  # whether it fails on a tool that has no description or no parameters


def find_tool_use(template: ChatTemplate) -> ToolUse:
    known = template.chat_tokenizer.tool_uses
    if template.source not in known:
        known[template.source] = _try_out(template.plain())
    tool_use: ToolUse = known[template.source]
    return tool_use


def detect_syntax(chat_tokenizer: ChatTokenizer, tool_set: ToolSet) -> CallSyntax:
    syntax = find_tool_use(choose_template(chat_tokenizer, tool_set.definitions)).syntax
    if syntax is None:
        names = ", ".join(dict.fromkeys(each.name for each in SYNTAXES))
        raise RequestError(
            f"This chat template writes calls of tools in none of the syntaxes that can be read: {names}. "
            "Leave out tools, or ask for the arguments with json_schema."
        )
    return syntax


def _try_out(template: ChatTemplate) -> ToolUse:
    question = template.try_apply([_QUESTION], _TOOLS)
    reads_tools = question != template.try_apply([_QUESTION], None)
    bare_tools = [{"type": "function", "function": {"name": "probe"}}]
    needs_whole_tools = template.try_apply([_QUESTION], bare_tools) is None

    with_call = template.try_apply([_QUESTION, probes.call(_ARGUMENTS), probes.message("tool")], _TOOLS)
    if with_call is None:
        return ToolUse(None, True, reads_tools, needs_whole_tools)
    writes_calls = _WORDS in with_call
    if writes_calls:
        syntax = _syntax_that_reads(template, with_call)
    else:
        prompts = (question or "") + _prompt_with_tools_elsewhere(template)
        width = template.chat_tokenizer.model_width
        syntax = next((each for each in SYNTAXES if each.is_meant_by(prompts, width)), None)
    return ToolUse(syntax, writes_calls, reads_tools, needs_whole_tools)


def _syntax_that_reads(template: ChatTemplate, with_call: str) -> CallSyntax | None:
    with_words = template.try_apply([_QUESTION, probes.message("assistant")], _TOOLS)
    answer = _after_same_start(with_call, with_words or "")
    for syntax in SYNTAXES:
        # A call may start as words do, and so before the first difference.
        answers = [answer, *_from_openings(syntax, with_call)]
        if any(syntax.closing in each and _reads_probe(syntax, each) for each in answers):
            return syntax
    # Many a trainer's template asks for Hermes' syntax, and writes the arguments as Python would.
    return Hermes() if HERMES_CALL.search(with_call) else None


def _after_same_start(text: str, other: str) -> str:
    differences = (place for place, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    place = next(differences, len(other))
    if in_marker := _UNCLOSED_MARKER.search(text[:place]):  # <think> and <tool_call> start alike
        place = in_marker.start()
    return text[place:]


def _from_openings(syntax: CallSyntax, with_call: str) -> list[str]:
    """The text from the last of each opening before the probe's arguments."""
    arguments_start = with_call.rfind(_WORDS)
    places = [with_call.rfind(opening, 0, arguments_start) for opening in syntax.openings]
    return [with_call[place:] for place in places if place >= 0]


def _reads_probe(syntax: CallSyntax, answer: str) -> bool:
    """Whether its parser gives back the call that the template wrote."""
    tool_set = parse_tool_set(_TOOLS, None, None)
    assert tool_set is not None
    parser = syntax.new_parser(tool_set, text_is_json=False)
    arguments = ""
    for part in parser.push(answer) + parser.flush():
        if isinstance(part, ToolCall):
            arguments = part.arguments
        elif isinstance(part, MoreArguments):
            arguments += part.text
    try:
        return bool(json.loads(arguments) == _ARGUMENTS)
    except (ValueError, RecursionError):
        return False


def _prompt_with_tools_elsewhere(template: ChatTemplate) -> str:
    variables: dict[str, Any] = {}
    for syntax in SYNTAXES:
        variables |= syntax.tool_variables(_TOOLS)
    # Not SmolLM2's way too: what that writes into the content would come back from any template.
    messages = Phi4Mini().show_tools([_QUESTION], _TOOLS)
    return replace(template, variables=variables).try_apply(messages, _TOOLS) or ""
