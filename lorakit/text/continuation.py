"""Ends a prompt inside its last message, for `continue_final_message`.

As in transformers, a mark is put at the end of that message's text, and the prompt is cut at the mark.
"""

from jinja2 import TemplateError

from lorakit.text.messages import TEMPLATE_THOUGHT_FIELDS, Message, as_parts

_MARK = "THE_ANSWER_GOES_ON_HERE"
# Whether the space after the mark survives tells whether the template trims a message.
_MARK_AND_SPACE = f"{_MARK} "


def mark_content(message: Message) -> tuple[Message, str]:
    """Also gives the text that is marked."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + _MARK_AND_SPACE}, content
    *parts, final = content
    marked = final | {"text": final["text"] + _MARK_AND_SPACE}
    return message | {"content": [*parts, marked]}, final["text"]


def mark_thought(message: Message) -> tuple[Message, str]:
    """The same for its thought, under every name by which a template may read it."""
    first, *others = as_parts(message["content"])
    if first["type"] == "thinking":
        marked = first | {"thinking": first["thinking"] + _MARK_AND_SPACE}
        return message | {"content": [marked, *others]}, first["thinking"]
    names = [name for name in TEMPLATE_THOUGHT_FIELDS if message.get(name)]
    thought = message[names[0]]
    return message | dict.fromkeys(names, thought + _MARK_AND_SPACE), thought


def cut_at_mark(rendered: str, marked_text: str) -> str:
    before, mark, after = rendered.rpartition(_MARK)
    if not mark or marked_text.strip() not in before:
        raise TemplateError("it drops or rewrites the last one, so continue_final_message cannot go on with it")
    return before if after.startswith(" ") else before.rstrip()
