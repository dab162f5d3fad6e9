"""From a conversation to the text that the model's chat template makes of it."""

import json
from functools import partial
from typing import Any

from lorakit.base.errors import RequestError, first_line
from lorakit.text.messages import Conversation, as_parts, as_text
from lorakit.text.sandbox import Sandbox
from lorakit.text.tokenizer import ChatTokenizer
from lorakit.text.tools import ToolSet

# A template that writes down what transformers gives it, to be handed to one in the sandbox.
_VARIABLES = (
    "{{ {'messages': messages, 'tools': tools, 'documents': documents,"
    " 'add_generation_prompt': add_generation_prompt} | tojson }}"
)

# An adapter's template may add this much to its input, which may itself grow by escapes and indents.
_MOST_ADDED_CHARACTERS, _MOST_GROWTH = 2**20, 4
_PROBE = "A probe"


def render_chat(chat_tokenizer: ChatTokenizer, chat: Conversation, tool_set: ToolSet | None) -> str:
    conversation, tools = chat.messages, tool_set.definitions if tool_set else None
    if not chat_tokenizer.has_images:
        conversation = [message | {"content": as_text(message["content"])} for message in conversation]
    elif not _takes_plain_text(chat_tokenizer):
        conversation = [message | {"content": as_parts(message["content"])} for message in conversation]
    text = apply_template(chat_tokenizer, conversation, tools)
    if tools and _is_same_without(text, chat_tokenizer, conversation, None):
        raise RequestError(
            "This chat template leaves tools out of the prompt, so the model would never see them. "
            "Use a model that takes tools, or ask for the arguments with json_schema."
        )
    if any("tool_calls" in message for message in conversation):
        bare = [{key: value for key, value in each.items() if key != "tool_calls"} for each in conversation]
        if _is_same_without(text, chat_tokenizer, bare, tools):
            raise RequestError("This chat template leaves tool_calls out of the prompt. Write them in the content.")
    return text


def apply_template(chat_tokenizer: ChatTokenizer, conversation: list[dict[str, Any]], tools: list[Any] | None) -> str:
    tokenizer, template = chat_tokenizer.tokenizer, chat_tokenizer.template
    if not (template or tokenizer.chat_template):
        raise RequestError("This model has no chat template. Use generate, --raw or /v1/completions.")
    apply = partial(tokenizer.apply_chat_template, conversation, tools, tokenize=False, add_generation_prompt=True)
    try:
        if template and chat_tokenizer.sandbox:
            variables = json.loads(str(apply(chat_template=_VARIABLES)))
            return _render_in(chat_tokenizer.sandbox, template, tokenizer.special_tokens_map | variables)
        return str(apply(chat_template=template))
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(f"The chat template refused these messages: {first_line(error)}.") from error


def _render_in(sandbox: Sandbox, template: str, variables: dict[str, Any]) -> str:
    """Jinja's own sandbox keeps a template from Python, but not from `9 ** (9 ** 9)` or a string that doubles."""
    characters = _MOST_ADDED_CHARACTERS + _MOST_GROWTH * len(json.dumps(variables))
    return str(sandbox.run("lorakit.text.template_rendering:render", template, variables, characters))


def _is_same_without(
    text: str, chat_tokenizer: ChatTokenizer, conversation: list[dict[str, Any]], tools: list[Any] | None
) -> bool:
    try:
        return apply_template(chat_tokenizer, conversation, tools) == text
    except RequestError:  # so it needs what was left out
        return False


def _takes_plain_text(chat_tokenizer: ChatTokenizer) -> bool:
    """Some vision templates read only a list of parts, and drop a string without a word."""
    template, known = (
        str(chat_tokenizer.template or chat_tokenizer.tokenizer.chat_template),
        chat_tokenizer.takes_plain_text,
    )
    if template not in known:
        try:
            known[template] = _PROBE in apply_template(chat_tokenizer, [{"role": "user", "content": _PROBE}], None)
        except RequestError:  # not kept, since the sandbox may be what failed
            return False
    return known[template]
