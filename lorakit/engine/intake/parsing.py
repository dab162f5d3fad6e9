"""From the arguments of `generate` or `chat` to items, checked as far as that needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.events import TaskName
from lorakit.base.settings import CHAT_SETTINGS, ChatInputs, Inputs, Request, Sampling, check_setting_names
from lorakit.text.messages import Conversation, choose_ending, image_list, parse_conversation
from lorakit.text.tools import ToolSet, parse_tool_set

_check = Checker(RequestError)


@dataclass(frozen=True)
class Item:
    prompt: str | list[int] | Conversation
    images: list[object]
    tool_set: ToolSet | None
    adapter: object
    sampling: Sampling
    n: int | None  # how many answers, if the caller wants a list of them
    task: TaskName = "generate"


def split_batch(prompt: Any, chat: bool) -> list[object] | None:
    """The prompts if `prompt` is a batch, and None if it is one."""
    prompts = as_list(prompt)
    if not isinstance(prompts, list):
        return None
    is_batch = _is_batch_of_chats(prompts) if chat else _is_batch_of_prompts(prompts)
    return prompts if is_batch else None


def _is_batch_of_prompts(values: list[object]) -> bool:
    """If not, they are the token ids of one prompt."""
    return not values or isinstance(as_list(values[0]), str | Request | list)


def _is_batch_of_chats(values: list[object]) -> bool:
    """If not, they are the messages of one conversation."""
    if any(isinstance(each, str) for each in values):
        raise RequestError(
            "A list of strings is ambiguous: it could be a batch or one conversation. For a batch, wrap "
            "each in Request(...). For a conversation, give messages with a role and a content."
        )
    return bool(values) and not isinstance(values[0], Mapping)


def parse_item(prompt: object, settings: Mapping[str, Any], chat: bool, variables: Mapping[str, Any]) -> Item:
    """`variables` are the engine's own for the chat template."""
    if isinstance(prompt, Request):
        settings = {**settings, **overrides_of(prompt)}
        prompt = prompt.prompt
    check_setting_names(settings, CHAT_SETTINGS)
    sampling = Sampling.pick(settings)
    inputs = Inputs.pick(settings)
    images = image_list(inputs.images)
    if chat:
        chat_inputs = ChatInputs.pick(settings)
        conversation = _conversation(prompt, chat_inputs, images, variables)
        tool_set = parse_tool_set(chat_inputs.tools, chat_inputs.tool_choice, chat_inputs.parallel_tool_calls)
        return Item(conversation, conversation.images, tool_set, inputs.adapter, sampling, inputs.n)
    for name in ChatInputs.declared():
        if settings.get(name) is not None:
            raise RequestError(f"The setting {name!r} is not supported without the chat template. Use chat.")
    text_or_ids = prompt if isinstance(prompt, str) else _token_ids(prompt)
    return Item(text_or_ids, images, None, inputs.adapter, sampling, inputs.n)


def _conversation(
    prompt: object, given: ChatInputs, images: list[object], variables: Mapping[str, Any]
) -> Conversation:
    conversation = parse_conversation(prompt, given.system, images)
    ending = choose_ending(conversation.messages[-1], given.continue_final_message, given.add_generation_prompt)
    return replace(conversation, variables={**variables, **given.chat_template_kwargs}, ending=ending)


def overrides_of(request: Request) -> dict[str, Any]:
    """None means "not given", except that adapter=None is the base model."""
    return {name: value for name, value in request.settings.items() if value is not None or name == "adapter"}


def _token_ids(prompt: object) -> list[int]:
    ids = as_list(prompt)
    if not isinstance(ids, list):
        raise _check.refuse("A prompt", "a string or a list of token ids", prompt)
    if ids and isinstance(ids[0], Mapping):
        raise RequestError("generate takes text or token ids. For a list of messages, call chat.")
    if all(type(token) is int for token in ids):
        return ids
    return [_check.whole("A token id", token, 0) for token in ids]


def as_list(value: Any) -> object:
    """A new list for a list, a tuple, or an array of numpy, torch or pandas. Anything else stays as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, list | tuple) else value
