"""Gives a template each message's content in a form that it can read: a string, or a list of parts.

Content stays as the caller gave it wherever the template shows it. Given a list, many templates
raise an error, drop it or write it in Python's notation. Given a string, some vision templates drop
it without a word.
"""

from typing import Literal

from lorakit.text import probes
from lorakit.text.messages import Content, Message, as_parts, has_image
from lorakit.text.templates import ChatTemplate

_Form = Literal["string", "one part", "several parts"]

_FIRST = "The first sample."
_SECOND = "The second sample."
_SAMPLES: dict[_Form, Content] = {
    "string": _FIRST,
    "one part": as_parts(_FIRST),
    "several parts": as_parts(_FIRST) + as_parts(_SECOND),
}
_PYTHON_NOTATION = "'type': 'text'"


def fit_contents(template: ChatTemplate, messages: list[Message], with_tools: bool) -> list[Message]:
    return [message | {"content": _fit(template, message, with_tools)} for message in messages]


def _fit(template: ChatTemplate, message: Message, with_tools: bool) -> Content:
    def shows(form: _Form) -> bool:
        return _shows(template, message["role"], form, with_tools)

    content: Content = message["content"]
    if isinstance(content, list):
        if has_image(content) or shows("one part" if len(content) == 1 else "several parts"):
            return content
        content = "\n".join(part["text"] for part in content)
    elif not template.chat_tokenizer.has_images:
        return content
    if not shows("string") and shows("one part"):
        return as_parts(content)
    return content


def _shows(template: ChatTemplate, role: str, form: _Form, with_tools: bool) -> bool:
    """Asked for each role, because a template may read the user's parts and not the system's."""
    known = template.chat_tokenizer.shown_forms
    key = template.source, role, form, with_tools
    if key not in known:
        text = _render_sample(template, role, _SAMPLES[form], with_tools)
        expected = [_FIRST, _SECOND] if form == "several parts" else [_FIRST]
        known[key] = all(sample in text for sample in expected) and _PYTHON_NOTATION not in text
    return known[key]


def _render_sample(template: ChatTemplate, role: str, sample: Content, with_tools: bool) -> str:
    tools = probes.TOOLS if with_tools else None
    for others in (probes.TEXT, as_parts(probes.TEXT)):  # whichever the template takes from the user
        text = template.try_apply(probes.conversation_with(role, sample, others), tools)
        if text is not None:
            return text
    return ""
