"""Puts an example in the form that a chat template takes."""

from lorakit.base.dataset_fields import as_list, starts_with_system
from lorakit.evaluation.data.cells import Messages, Text, plain_value
from lorakit.evaluation.data.examples import Example
from lorakit.evaluation.options import EvaluationError, EvaluationOptions


def is_chat(example: Example, options: EvaluationOptions, has_template: bool) -> bool:
    """Plain text stays plain, as in TRL, unless something asks for the chat template."""
    if example.prompt is None:
        return False
    if isinstance(example.prompt, list) or isinstance(example.answer, list):
        return True
    if options.chat is False and (example.system is not None or example.images):
        raise EvaluationError("A system message or an image needs the chat template, which is turned off.")
    if options.chat is not None:
        return options.chat
    return example.system is not None or bool(example.images) or (example.label is not None and has_template)


def as_messages(text: Text, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def prompt_messages(example: Example) -> Messages:
    """With the system message, and with each image inside its message, so that any start of them stands alone."""
    assert example.prompt is not None
    messages = as_messages(example.prompt, "user")
    if example.system is not None and not starts_with_system(messages):
        messages = [{"role": "system", "content": example.system}, *messages]
    return _with_images(messages, example.images) if example.images else messages


def _with_images(messages: Messages, images: list[object]) -> Messages:
    """They fill the image parts, or else lead the user's first message, as in TRL."""
    filled = plain_value(messages)  # a deep copy
    parts = [part for message in filled for part in as_list(message.get("content"))]
    places = [part for part in parts if isinstance(part, dict) and part.get("type") == "image"]
    if not places:
        first = next((message for message in filled if message.get("role") == "user"), filled[0])
        places = [{"type": "image"} for _ in images]
        content = first.get("content")
        if not isinstance(content, list):
            content = [{"type": "text", "text": content}]
        first["content"] = [*places, *content]
    if len(places) != len(images):
        raise EvaluationError(f"Its messages have {len(places)} image parts, for {len(images)} images.")
    for place, image in zip(places, images, strict=True):
        place["image"] = image
    return list(filled)
