"""Checks OpenAI-style messages, and puts them in the form that chat templates take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lorakit.base.checks import Checker
from lorakit.base.errors import ContextOverflowError, RequestError
from lorakit.text.tools import parse_calls

Message = dict[str, Any]
Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image"}
Content = str | list[Part]
# Where a prompt ends: in a new turn of the assistant, in its last message's content or thought, or after it.
Ending = Literal["new turn", "continued", "continued thought", "closed"]

# Each takes a few tokens, so this many fill a long context. The parts and the tool calls have the same limit.
MOST_MESSAGES = 2**16
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients send back the thought of an answer under either name.
THOUGHT_FIELDS = ("reasoning", "reasoning_content")
# The templates of gpt-oss and LFM read a name of their own, which clients do not use.
TEMPLATE_THOUGHT_FIELDS = (*THOUGHT_FIELDS, "thinking")

_check = Checker(RequestError)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    images: list[object]  # as they were given, in the order of their parts
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    ending: Ending = "new turn"


def image_list(images: object) -> list[object]:
    """The `images` setting, which may be a single one."""
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]


def parse_conversation(messages: object, system: object, images: list[object]) -> Conversation:
    if not isinstance(messages, str | list | tuple):
        raise _check.refuse("messages", "a string or a list of messages", messages)
    if not messages:
        raise RequestError("The conversation is empty. Give at least one message.")
    given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    _check_size(given)
    parsed = [_parse_message(f"messages[{index}]", message) for index, message in enumerate(given)]
    if system is not None:
        if parsed[0]["role"] == "system":
            raise RequestError("The messages already start with a system message. Leave out that, or system=.")
        parsed.insert(0, {"role": "system", "content": _check.text("system", system)})
    _attach_images(parsed, images)
    return Conversation(parsed, [part.pop("image") for part in _image_parts(parsed)])


def choose_ending(last: Message, continue_final_message: bool | str, add_generation_prompt: bool | None) -> Ending:
    if continue_final_message:
        if add_generation_prompt:
            raise RequestError(
                "continue_final_message goes on with the last message, and add_generation_prompt starts a new one. "
                "Keep one.",
                field="continue_final_message",
            )
        return _continuation(last, is_of_thought=continue_final_message in THOUGHT_FIELDS)
    if add_generation_prompt is None and last["role"] == "assistant":
        raise RequestError(
            "The conversation ends with the assistant's turn. To go on with that turn, set continue_final_message. "
            "For another turn after it, set add_generation_prompt. If it is the expected answer, leave it out."
        )
    return "closed" if add_generation_prompt is False else "new turn"


def _continuation(last: Message, is_of_thought: bool) -> Ending:
    """Whatever follows the continued text would be cut off, so there must be none."""
    if is_of_thought:
        needs = "has a thought, and neither content nor tool_calls"
        can_go_on = bool(thought_of(last)) and not last["content"]
    else:
        needs = "ends with text, and has no tool_calls"
        can_go_on = as_parts(last["content"])[-1]["type"] == "text"
    if not can_go_on or "tool_calls" in last:
        raise RequestError(f"continue_final_message needs a last message that {needs}.", field="continue_final_message")
    return "continued thought" if is_of_thought else "continued"


def check_message_count(count: int, counted: str = "messages") -> None:
    if count > MOST_MESSAGES:
        raise ContextOverflowError(
            f"A conversation of {count} {counted} cannot fit: the limit is {MOST_MESSAGES}. Shorten it.",
            prompt_tokens=count,
            limit=MOST_MESSAGES,
        )


def as_parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def thought_of(message: Message) -> str:
    if message["role"] != "assistant":
        return ""
    return next(filter(None, map(message.get, THOUGHT_FIELDS)), "")


def has_image(parts: list[Part]) -> bool:
    return any(part["type"] == "image" for part in parts)


def _check_size(messages: Sequence[object]) -> None:
    """Counting comes first, because checking each message costs far more."""
    check_message_count(len(messages))
    for key, counted in (("content", "parts"), ("tool_calls", "tool calls")):
        values = (message.get(key) for message in messages if isinstance(message, Mapping))
        count = sum(len(value) for value in values if isinstance(value, list | tuple))
        check_message_count(count, counted)


def _image_parts(messages: list[Message]) -> list[Part]:
    parts = (part for message in messages for part in as_parts(message["content"]))
    return [part for part in parts if part["type"] == "image"]


def _attach_images(messages: list[Message], images: list[object]) -> None:
    """The images fill the parts that have none, as in transformers, or else lead the user's last message."""
    unfilled = [part for part in _image_parts(messages) if part["image"] is None]
    if unfilled:
        if len(unfilled) != len(images):
            raise RequestError(f"The messages have {len(unfilled)} image parts to fill, and images= has {len(images)}.")
        for part, image in zip(unfilled, images, strict=True):
            part["image"] = image
    elif images:
        from_user = [message for message in messages if message["role"] == "user"]
        if not from_user:
            raise RequestError("images= goes with the user's last message, and there is none.")
        last = from_user[-1]
        leading = [{"type": "image", "image": image} for image in images]
        last["content"] = leading + as_parts(last["content"])


def _parse_message(name: str, message: object) -> Message:
    if not isinstance(message, Mapping):
        raise _check.refuse(name, "a dict with a role and a content", message)
    parsed = dict(message)
    role = _check.choice(f"{name}.role", message.get("role"), _ROLES)
    # OpenAI renamed the system role, and templates know only the old name.
    parsed["role"] = "system" if role == "developer" else role

    content = message.get("content")
    if role == "assistant":
        _check_thought(name, parsed)
    if content is None and thought_of(parsed):  # the answer was cut off while it thought
        content = ""
    if message.get("tool_calls"):
        if role != "assistant":
            raise RequestError(f"{name} has tool_calls, which only the assistant's messages can have.")
        parsed["tool_calls"] = parse_calls(f"{name}.tool_calls", message["tool_calls"])
        if content is None:
            content = ""
    else:
        parsed.pop("tool_calls", None)  # templates take the key itself to mean a call
    parsed["content"] = _parse_content(f"{name}.content", content)
    return parsed


def _check_thought(name: str, message: Message) -> None:
    given = [key for key in THOUGHT_FIELDS if message.get(key) is not None]
    thoughts = {_check.text(f"{name}.{key}", message[key]) for key in given}
    if len(thoughts - {""}) > 1:
        raise RequestError(f"{name} has reasoning and reasoning_content, and they differ. Keep one.")


def _parse_content(name: str, content: object) -> Content:
    if not isinstance(content, list):
        return _check.text(name, content)
    parts = [_parse_part(f"{name}[{index}]", part) for index, part in enumerate(content)]
    return parts or ""


def _parse_part(name: str, part: object) -> Part:
    match part:
        case {"type": "text", **rest}:
            return {"type": "text", "text": _check.text(f"{name}.text", rest.get("text"))}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "image": url}
        case {"type": "image_url", **rest}:
            expected = 'a dict such as {"url": "data:..."}'
            raise _check.refuse(f"{name}.image_url", expected, rest.get("image_url"))
        case {"type": "image", **rest}:  # transformers' own form
            sources = [rest[key] for key in ("image", "path", "url") if key in rest]
            return {"type": "image", "image": sources[0] if sources else None}
        case {"type": str(kind)} if "audio" in kind or "video" in kind:
            medium = "audio" if "audio" in kind else "video"
            raise RequestError(f"{name} is {medium}, which lorakit does not take on any model. Give text or images.")
        case {"type": kind}:
            raise _check.refuse(f"{name}.type", "'text' or 'image_url'", kind)
    raise _check.refuse(name, "a dict with a type", part)
