"""From the arguments of `generate` or `chat` to items, checked as far as that needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.settings import Request, Sampling
from lorakit.text.messages import Conversation, image_list, parse_conversation
from lorakit.text.tools import ToolSet, parse_tool_set

_TOOL_SETTINGS = ("tools", "tool_choice", "parallel_tool_calls")
_CHAT_SETTINGS = ("system", *_TOOL_SETTINGS)
_SAMPLING_SETTINGS = tuple(setting.name for setting in fields(Sampling))
SETTINGS = ("adapter", "images", *_CHAT_SETTINGS, *_SAMPLING_SETTINGS)

_check = Checker(RequestError)


@dataclass(frozen=True)
class Item:
    prompt: str | list[int] | Conversation
    images: list[object]
    tool_set: ToolSet | None
    adapter: object
    sampling: Sampling


def split_batch(prompt: Any, chat: bool) -> list[object] | None:
    """The prompts if `prompt` is a batch, and None if it is one."""
    prompts = _as_list(prompt)
    if not isinstance(prompts, list):
        return None
    if not chat:
        return prompts if not prompts or isinstance(_as_list(prompts[0]), str | Request | list) else None
    if any(isinstance(each, str) for each in prompts):
        raise RequestError(
            "A list of strings is ambiguous: it could be a batch or one conversation. For a batch, wrap "
            "each in Request(...). For a conversation, give messages with a role and a content."
        )
    return prompts if prompts and not isinstance(prompts[0], Mapping) else None


def parse_item(prompt: object, settings: Mapping[str, Any], chat: bool) -> Item:
    if isinstance(prompt, Request):
        # None means "not given", except that adapter=None is the base.
        own = {name: value for name, value in prompt.settings.items() if value is not None or name == "adapter"}
        prompt, settings = prompt.prompt, {**settings, **own}
    _check.names("setting", settings, SETTINGS)
    sampling = Sampling.parse({name: value for name, value in settings.items() if name in _SAMPLING_SETTINGS})
    images, adapter = image_list(settings.get("images")), settings.get("adapter")
    if chat:
        conversation = parse_conversation(prompt, settings.get("system"), images)
        tool_set = parse_tool_set(*map(settings.get, _TOOL_SETTINGS))
        return Item(conversation, conversation.images, tool_set, adapter, sampling)
    for name in _CHAT_SETTINGS:
        if settings.get(name) is not None:
            raise RequestError(f"The setting {name!r} is not supported without the chat template. Use chat.")
    return Item(prompt if isinstance(prompt, str) else _token_ids(prompt), images, None, adapter, sampling)


def _token_ids(prompt: object) -> list[int]:
    ids = _as_list(prompt)
    if not isinstance(ids, list):
        raise _check.refuse("A prompt", "a string or a list of token ids", prompt)
    if ids and isinstance(ids[0], Mapping):
        raise RequestError("generate takes text or token ids. For a list of messages, call chat.")
    if all(type(token) is int for token in ids):
        return ids
    return [_check.whole("A token id", token, 0) for token in ids]


def _as_list(value: Any) -> object:
    """A new list for a list, a tuple, or an array of numpy, torch or pandas. Anything else stays as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, list | tuple) else value
