"""Ends a prompt inside its last message, for `continue_final_message`.

As in transformers, a mark is put at the end of that message's text, and the prompt is cut at the mark.
"""

from jinja2 import TemplateError

from lorakit.text.messages import Message

_MARK = "THE_ANSWER_GOES_ON_HERE"
# Whether the space after the mark survives tells whether the template trims a message.
_MARK_AND_SPACE = f"{_MARK} "


def with_mark(messages: list[Message]) -> tuple[list[Message], str]:
    """Also gives the text that is marked."""
    *earlier, last = messages
    content = last["content"]
    if isinstance(content, str):
        return [*earlier, last | {"content": content + _MARK_AND_SPACE}], content
    *parts, final = content
    marked = final | {"text": final["text"] + _MARK_AND_SPACE}
    return [*earlier, last | {"content": [*parts, marked]}], final["text"]


def cut_at_mark(rendered: str, marked_text: str) -> str:
    before, mark, after = rendered.rpartition(_MARK)
    if not mark or marked_text.strip() not in before:
        raise TemplateError("it drops or rewrites the last one, so continue_final_message cannot go on with it")
    return before if after.startswith(" ") else before.rstrip()
