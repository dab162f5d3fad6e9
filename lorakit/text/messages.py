"""Checks OpenAI-style messages, and puts them in the form that chat templates take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.text.tools import parse_calls

_check = Checker(RequestError)


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]  # each content is text, or a list if it has images or several parts
    images: list[object]  # as they were given, in the order of their parts


def image_list(images: object) -> list[object]:
    """The `images` setting, which may be a single one."""
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]


def parse_conversation(messages: object, system: object, images: list[object]) -> Conversation:
    if not isinstance(messages, str | list | tuple):
        raise _check.refuse("messages", "a string or a list of messages", messages)
    if not messages:
        raise RequestError("The conversation is empty. Give at least one message.")
    items = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    parsed = [_parse_message(f"messages[{index}]", item) for index, item in enumerate(items)]
    if system is not None:
        if parsed[0]["role"] == "system":
            raise RequestError("The messages already start with a system message. Leave out that, or system=.")
        parsed.insert(0, {"role": "system", "content": _check.text("system", system)})
    _attach(parsed, images)
    return Conversation(parsed, [part.pop("image") for part in _image_parts(parsed)])


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_text(content: str | list[dict[str, Any]]) -> str:
    return "\n".join(part["text"] for part in as_parts(content))


def _image_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [part for message in messages for part in as_parts(message["content"]) if part["type"] == "image"]


def _attach(messages: list[dict[str, Any]], images: list[object]) -> None:
    """The images fill the parts that have none, as in transformers, or else lead the user's last message."""
    if empty := [part for part in _image_parts(messages) if part["image"] is None]:
        if len(empty) != len(images):
            raise RequestError(f"The messages have {len(empty)} image parts to fill, and images= has {len(images)}.")
        for part, image in zip(empty, images, strict=True):
            part["image"] = image
    elif images:
        last = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if last is None:
            raise RequestError("images= goes with the user's last message, and there is none.")
        last["content"] = [*({"type": "image", "image": image} for image in images), *as_parts(last["content"])]


def _parse_message(name: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _check.refuse(name, "a dict with a role and a content", message)
    role = _check.choice(f"{name}.role", message.get("role"), ("system", "developer", "user", "assistant", "tool"))
    content, fields = message.get("content"), {key: value for key, value in message.items() if key != "tool_calls"}
    if calls := message.get("tool_calls"):
        if role != "assistant":
            raise RequestError(f"{name} has tool_calls, which only the assistant's messages can have.")
        fields["tool_calls"] = parse_calls(f"{name}.tool_calls", calls)
        content = "" if content is None else content
    # OpenAI renamed the system role, and templates know only the old name.
    role = "system" if role == "developer" else role
    return {**fields, "role": role, "content": _parse_content(f"{name}.content", content)}


def _parse_content(name: str, content: object) -> str | list[dict[str, Any]]:
    if not isinstance(content, list):
        return _check.text(name, content)
    parts = [_parse_part(f"{name}[{index}]", part) for index, part in enumerate(content)]
    return parts if len(parts) > 1 or _image_parts([{"content": parts}]) else as_text(parts)


def _parse_part(name: str, part: object) -> dict[str, Any]:
    match part:
        case {"type": "text", **rest}:
            return {"type": "text", "text": _check.text(f"{name}.text", rest.get("text"))}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "image": url}
        case {"type": "image_url", **rest}:
            raise _check.refuse(f"{name}.image_url", 'a dict such as {"url": "data:..."}', rest.get("image_url"))
        case {"type": "image", **rest}:  # transformers' own form
            return {
                "type": "image",
                "image": next((rest[key] for key in ("image", "path", "url") if key in rest), None),
            }
        case {"type": kind}:
            raise _check.refuse(f"{name}.type", "'text' or 'image_url'", kind)
    raise _check.refuse(name, "a dict with a type", part)
