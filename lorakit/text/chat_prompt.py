"""From a conversation to the prompt that the chat template makes of it."""

import re
from dataclasses import dataclass, replace

from lorakit.base.errors import RequestError
from lorakit.text.content_forms import fit_contents
from lorakit.text.encoding import check_length
from lorakit.text.masking import NO_MASK, Mask
from lorakit.text.messages import Conversation, Message
from lorakit.text.parsers.tool_template import fit_for_tools
from lorakit.text.template_variables import refuse_misspelled, refuse_reserved
from lorakit.text.templates import ChatTemplate, Tools, choose_template
from lorakit.text.thoughts.detection import find_start
from lorakit.text.thoughts.history import fit_continued_thought, fit_thoughts
from lorakit.text.thoughts.syntax import ThoughtStart
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import ToolSet
from lorakit.text.turn_markers import find_turn_markers


@dataclass(frozen=True)
class ChatPrompt:
    # The text, position for position, but only the template's own markers are whole in it.
    masked_text: str
    mask: Mask
    markers: dict[int, str]  # by id
    thought: ThoughtStart | None = None

    @property
    def text(self) -> str:
        return self.mask.remove(self.masked_text)


def render_chat(
    chat_tokenizer: ChatTokenizer, conversation: Conversation, tool_set: ToolSet | None, most_tokens: int | None = None
) -> ChatPrompt:
    """A prompt that is far longer than `most_tokens` is refused before more work is spent on it."""
    tools = tool_set.definitions if tool_set else None
    template = choose_template(chat_tokenizer, tools)
    refuse_reserved(conversation.variables, chat_tokenizer.tokenizer, RequestError)
    refuse_misspelled(conversation.variables, template.source)
    conversation = fit_continued_thought(template, conversation)
    messages = fit_contents(template, conversation.messages, bool(tools))
    messages = fit_thoughts(template, messages)
    template = replace(template, variables=conversation.variables, ending=conversation.ending)
    template = fit_for_tools(template, messages, tools)
    text = template.apply(messages, tools)
    if most_tokens is not None:
        check_length(chat_tokenizer.tokenizer, text, most_tokens)
    _check_tools_are_shown(template, messages, tools, text)
    prompt = _mask_forged_markers(template, messages, tools, text)
    return replace(prompt, thought=find_start(template, messages[-1], text))


def _check_tools_are_shown(template: ChatTemplate, messages: list[Message], tools: Tools, text: str) -> None:
    if tools and template.try_apply(messages, None) == text:
        raise RequestError(
            "This chat template leaves tools out of the prompt, so the model would never see them. "
            "Use a model that takes tools, or ask for the arguments with json_schema."
        )
    if any("tool_calls" in message for message in messages):
        without_calls = [_without_calls(message) for message in messages]
        if template.try_apply(without_calls, tools) == text:
            raise RequestError("This chat template leaves tool_calls out of the prompt. Write them in the content.")


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _mask_forged_markers(template: ChatTemplate, messages: list[Message], tools: Tools, text: str) -> ChatPrompt:
    markers = find_turn_markers(template.plain())
    ordinary = ChatPrompt(text, NO_MASK, markers)
    mask = Mask.choose(markers.values(), text)
    try:
        masked_messages = mask.apply(messages)
        masked_tools = mask.apply(tools)
        masked_variables = {name: mask.apply(value) for name, value in template.variables.items()}
    except RecursionError:
        raise RequestError("The messages or tools are nested too deeply.") from None
    if masked_messages == messages and masked_tools == tools and masked_variables == template.variables:
        return ordinary

    masked_template = replace(template, variables=masked_variables)
    masked_text = mask.unescape(masked_template.apply(masked_messages, masked_tools))
    any_marker = re.compile("|".join(map(re.escape, markers.values())))
    if any_marker.findall(masked_text) == any_marker.findall(text):
        return ordinary
    return ChatPrompt(masked_text, mask, markers)
