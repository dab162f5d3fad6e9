"""From a conversation to the text that the model's chat template makes of it."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from lorakit.checks import Checker
from lorakit.errors import RequestError, first_line
from lorakit.lora.language import Language
from lorakit.models.tools import Offer, parse_calls

# A template that writes down what transformers gives it, to be handed to one in the sandbox.
_VARIABLES = (
    "{{ {'messages': messages, 'tools': tools, 'documents': documents,"
    " 'add_generation_prompt': add_generation_prompt} | tojson }}"
)

_check = Checker(RequestError)


def render_chat(language: Language, messages: object, system: object = None, offer: Offer | None = None) -> str:
    conversation, tools = _parse_conversation(messages, system), offer.definitions if offer else None
    text = apply_template(language, conversation, tools)
    if tools and _is_same_without(text, language, conversation, None):
        raise RequestError(
            "This chat template leaves tools out of the prompt, so the model would never see them. "
            "Use a model that takes tools, or ask for the arguments with json_schema."
        )
    if any("tool_calls" in message for message in conversation):
        bare = [{key: value for key, value in each.items() if key != "tool_calls"} for each in conversation]
        if _is_same_without(text, language, bare, tools):
            raise RequestError("This chat template leaves tool_calls out of the prompt. Write them in the content.")
    return text


def apply_template(language: Language, conversation: list[dict[str, Any]], tools: list[Any] | None) -> str:
    tokenizer, template = language.tokenizer, language.template
    if not (template or tokenizer.chat_template):
        raise RequestError("This model has no chat template. Use generate, --raw or /v1/completions.")
    apply = partial(tokenizer.apply_chat_template, conversation, tools, tokenize=False, add_generation_prompt=True)
    try:
        if template and language.sandbox:
            variables = json.loads(str(apply(chat_template=_VARIABLES)))
            return language.sandbox.render(template, tokenizer.special_tokens_map | variables)
        return str(apply(chat_template=template))
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(f"The chat template refused these messages: {first_line(error)}.") from error


def _is_same_without(
    text: str, language: Language, conversation: list[dict[str, Any]], tools: list[Any] | None
) -> bool:
    try:
        return apply_template(language, conversation, tools) == text
    except RequestError:  # so it needs what was left out
        return False


def _parse_conversation(messages: object, system: object) -> list[dict[str, Any]]:
    if not isinstance(messages, str | list | tuple):
        raise _check.refuse("messages", "a string or a list of messages", messages)
    if not messages:
        raise RequestError("The conversation is empty. Give at least one message.")
    items = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    conversation = [_parse_message(f"messages[{index}]", item) for index, item in enumerate(items)]
    if system is None:
        return conversation
    if conversation[0]["role"] == "system":
        raise RequestError("The messages already start with a system message. Leave out that, or system=.")
    return [{"role": "system", "content": _check.text("system", system)}, *conversation]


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
    if isinstance(content, list):
        content = "\n".join(_parse_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    # OpenAI renamed the system role, and templates know only the old name.
    role = "system" if role == "developer" else role
    return {**fields, "role": role, "content": _check.text(f"{name}.content", content)}


def _parse_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        raise _check.refuse(name, "a dict with a type", part)
    if part.get("type") != "text":
        raise RequestError(f"{name} has the type {part.get('type')!r}, and only 'text' is supported.")
    return _check.text(f"{name}.text", part.get("text"))
