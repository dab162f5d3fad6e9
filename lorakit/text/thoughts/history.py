"""Hands the thought of an earlier answer to a template, in the form that the template reads.

Whether it then reaches the prompt is the template's choice. Most keep only those since the user's last message.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from lorakit.text import probes
from lorakit.text.messages import TEMPLATE_THOUGHT_FIELDS, Conversation, Message, as_parts, thought_of
from lorakit.text.templates import ChatTemplate
from lorakit.text.thoughts.detection import find_syntax
from lorakit.text.thoughts.syntax import THINK_TAGS

_SAMPLE = "A sample thought."


def fit_thoughts(template: ChatTemplate, messages: list[Message]) -> list[Message]:
    if not any(map(thought_of, messages)):
        return messages
    fields = _fields_named_by(template)
    return [_fit(template, message, fields) for message in messages]


def fit_continued_thought(template: ChatTemplate, conversation: Conversation) -> Conversation:
    """A template that has no field for a thought, such as DeepSeek R1's, goes on with one in the content."""
    if conversation.ending != "continued thought" or _fields_named_by(template):
        return conversation
    *earlier, last = conversation.messages
    syntax = find_syntax(template) or THINK_TAGS
    opened = last | {"content": f"{syntax.opening}\n{thought_of(last)}"}
    return replace(conversation, messages=[*earlier, opened], ending="continued")


def _fields_named_by(template: ChatTemplate) -> list[str]:
    """A probe could miss a name, since a template's variables may decide whether it shows a thought."""
    return [name for name in TEMPLATE_THOUGHT_FIELDS if re.search(rf"\b{name}\b", template.source)]


def _fit(template: ChatTemplate, message: Message, fields: list[str]) -> Message:
    thought = thought_of(message)
    if not thought:
        return message
    if _learn(template, _reads_only_parts, fields):
        return _with_part(message, thought)
    if "tool_calls" in message and message["content"] and _learn(template, _has_one_text_for_calls, fields):
        said = [part.get("text", "") for part in as_parts(message["content"])]
        thought = "\n\n".join([thought, *said])
        message = message | {"content": ""}
    return _with_fields(message, thought, fields)


def _with_fields(message: Message, thought: str, fields: list[str]) -> Message:
    return message | dict.fromkeys(fields, thought)


def _with_part(message: Message, thought: str) -> Message:
    part = {"type": "thinking", "thinking": thought}
    rest = {key: value for key, value in message.items() if key not in TEMPLATE_THOUGHT_FIELDS}
    return rest | {"content": [part, *as_parts(message["content"])]}


def _learn(template: ChatTemplate, probe: Callable[[ChatTemplate, list[str]], bool], fields: list[str]) -> bool:
    known = template.chat_tokenizer.shown_forms
    key = template.source, probe
    if key not in known:
        known[key] = probe(template, fields)
    return known[key]


def _reads_only_parts(template: ChatTemplate, fields: list[str]) -> bool:
    """Magistral's takes a thought only as a part of the content."""
    syntax = find_syntax(template)
    if syntax is None or fields != ["thinking"]:
        return False
    answer = _with_part(probes.message("assistant"), _SAMPLE)
    prompt = template.try_apply([probes.message("user"), answer, probes.message("user")], None)
    return syntax.opening + _SAMPLE in (prompt or "")


def _has_one_text_for_calls(template: ChatTemplate, fields: list[str]) -> bool:
    """gpt-oss's writes the content beside a call as its thought, and refuses to be given both."""

    def takes(content: str) -> bool:
        call = _with_fields(probes.call() | {"content": content}, _SAMPLE, fields)
        messages = [probes.message("user"), call, probes.message("tool")]
        return template.try_apply(messages, probes.TOOLS) is not None

    return takes("") and not takes(probes.TEXT)
