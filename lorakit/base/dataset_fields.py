"""Undoes what `datasets`, pandas and older conventions do to the messages, tools and images of a row."""

import json
from contextlib import suppress
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def clean_messages(messages: list[Fields]) -> list[Fields]:
    """`datasets` gives every message the keys that any has, as null. A template would take them as set."""
    cleaned = []
    for given in messages:
        message = without_nulls(given)
        if "role" not in message and "from" in message:  # ShareGPT's names
            speaker = str(message.pop("from"))
            message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
            message["content"] = message.pop("value", None)
        if is_list_of_objects(message.get("content")):
            message["content"] = [without_nulls(part) for part in message["content"]]
        cleaned.append(message)
    return cleaned


def split_off_answer(messages: list[Fields]) -> tuple[list[Fields], list[Fields]]:
    """The question, and the assistant's messages that end the conversation."""
    end = len(messages)
    while end > 0 and is_assistant(messages[end - 1]):
        end -= 1
    return messages[:end], messages[end:]


def stored_image(image: object) -> object:
    """`datasets` saves an image as an object, with its content or with the path of its file."""
    match image:
        case {"bytes": None, "path": str(path)}:
            return path
        case {"bytes": bytes(content)}:
            return content
    return image


def from_json_text(value: object) -> Any:
    """A column whose rows differ in shape is often saved as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError):
            parsed = json.loads(value)
            if parsed == [] or is_list_of_objects(parsed):
                return parsed
    return value


def without_padding(value: Any) -> Any:
    """Tools without the nulls that `datasets` adds. In a schema, only `default` and `const` can mean a null."""
    if isinstance(value, list):
        return [without_padding(each) for each in value]
    if not isinstance(value, dict):
        return value
    cleaned = {}
    for key, each in value.items():
        if key in ("default", "const"):
            cleaned[key] = each
        elif each is not None:
            cleaned[key] = without_padding(each)
    return cleaned


def without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}


def text_of(message: Fields) -> str:
    content = message.get("content")
    if content in (None, []):  # as beside a call
        return ""
    if is_list_of_objects(content):
        return "".join(str(part.get("text") or "") for part in content)
    return str(content)


def starts_with_system(prompt: Any) -> bool:
    return is_list_of_objects(prompt) and prompt[0].get("role") in ("system", "developer")


def is_assistant(message: Fields) -> bool:
    return message.get("role") == "assistant"


def is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
