"""From a conversation to the text that the model's chat template makes of it."""

from collections.abc import Mapping
from typing import Any

from lorakit.checks import Checker
from lorakit.errors import RequestError, first_line
from lorakit.lora.language import Language

_check = Checker(RequestError)


def render_chat(language: Language, messages: object, system: object = None) -> str:
    conversation = _parse_conversation(messages, system)
    tokenizer, template = language.tokenizer, language.template
    if not (template or tokenizer.chat_template):
        raise RequestError("This model has no chat template. Use generate, --raw or /v1/completions.")
    try:
        return str(
            tokenizer.apply_chat_template(
                conversation, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(f"The chat template refused these messages: {first_line(error)}.") from error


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
    if message.get("tool_calls"):
        raise RequestError(f"{name} has tool_calls, and tools are not supported.")
    role = _check.choice(f"{name}.role", message.get("role"), ("system", "developer", "user", "assistant", "tool"))
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_parse_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    # OpenAI renamed the system role, and templates know only the old name.
    role = "system" if role == "developer" else role
    return {**message, "role": role, "content": _check.text(f"{name}.content", content)}


def _parse_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        raise _check.refuse(name, "a dict with a type", part)
    if part.get("type") != "text":
        raise RequestError(f"{name} has the type {part.get('type')!r}, and only 'text' is supported.")
    return _check.text(f"{name}.text", part.get("text"))
