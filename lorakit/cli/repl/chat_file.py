"""A saved chat. docs/chat.md describes the format."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import LorakitError, first_line
from lorakit.base.files import has_content, replace_atomically
from lorakit.cli.destinations import writing
from lorakit.cli.repl.attachments import split_content
from lorakit.cli.repl.conversation import Conversation, Turn
from lorakit.cli.repl.settings import checked

_FORMAT = "lorakit-chat"
_VERSION = 2  # which added an answer's reasoning, and these settings
_NEW_SETTINGS = {
    "add_generation_prompt",
    "chat_template_kwargs",
    "choice",
    "continue_final_message",
    "min_tokens",
    "n",
    "regex",
    "skip_special_tokens",
    "stop_token_ids",
}
_FIELDS = ("format", "version", "model", "adapter", "settings", "messages")
_MESSAGE_FIELDS = ("role", "content", "adapter")
_ANSWER_FIELDS = (*_MESSAGE_FIELDS, "reasoning")

_check = Checker(LorakitError)


class OwnFiles:
    """The files that the present chat was opened from or saved to, and what they held then.

    /save replaces only these unasked. Any other saved chat has turns that would be lost.
    """

    def __init__(self) -> None:
        self.latest: Path | None = None
        self._digests: dict[Path, bytes] = {}

    def add(self, path: Path) -> None:
        self.latest = path
        if path.is_file():
            self._digests[path.resolve()] = _digest_of(path)

    def refuse_another_chat(self, path: Path) -> None:
        with writing(path):
            if not _is_saved_chat(path):
                return
            known = self._digests.get(path.resolve())
            if known == _digest_of(path):
                return
        problem = "holds another chat" if known is None else "has been changed since this chat last used it"
        raise LorakitError(path, f" {problem}. Choose another name, or replace it with /save --overwrite ", path)


def save_chat(path: Path, conversation: Conversation, model: str) -> None:
    """Replaces only a saved chat, so that a slip in the name cannot destroy another file."""
    text = json.dumps(_document_of(conversation, model), indent=2, ensure_ascii=False) + "\n"
    with writing(path):
        is_empty_file = path.is_file() and not has_content(path)
        if path.exists() and not is_empty_file and not _is_saved_chat(path):
            raise LorakitError(path, " exists, and is not a chat that this lorakit can open. Choose another name.")
        # The model's path may hold a lone surrogate, and this spells it as JSON does.
        replace_atomically(path, [text.encode(errors="backslashreplace")])


def read_chat(path: Path) -> tuple[Conversation, str | None]:
    """The conversation, and the base model that it was held with."""
    try:
        document = _read_document(path)
        return _conversation_of(document), _optional_text("model", document.get("model"))
    except LorakitError as error:
        raise LorakitError("Cannot open ", path, ": ", error) from None


def _document_of(conversation: Conversation, model: str) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    if conversation.system is not None:
        messages.append({"role": "system", "content": conversation.system})
    for turn in conversation.turns:
        messages.append(turn.question_message())
        messages.append(turn.answer_message() | {"adapter": turn.adapter})
    has_reasoning = any(turn.reasoning for turn in conversation.turns)
    has_new_settings = not _NEW_SETTINGS.isdisjoint(conversation.settings)
    return {
        "format": _FORMAT,
        "version": _VERSION if has_reasoning or has_new_settings else 1,  # the oldest that can hold it
        "model": model,
        "adapter": conversation.adapter,
        "settings": conversation.settings,
        "messages": messages,
    }


def _digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _is_saved_chat(path: Path) -> bool:
    if not has_content(path):
        return False
    try:
        _read_document(path)
    except LorakitError:
        return False
    return True


def _read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())  # from bytes, it takes byte order marks and UTF-16
    except OSError as error:
        raise LorakitError(f"{first_line(error)}.") from None
    except UnicodeError:
        raise LorakitError("it is not UTF-8 text. If it is a chat, save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise LorakitError(f"it is damaged, or not JSON ({first_line(error)}).") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise LorakitError(f'it is not a saved chat, which has "format": "{_FORMAT}".')
    version = _check.whole("version", document.get("version"), 1)
    if version > _VERSION:
        raise LorakitError(f"it has version {version}, and this lorakit reads up to {_VERSION}. Upgrade lorakit.")
    return document


def _conversation_of(document: dict[str, Any]) -> Conversation:
    _check.names("field", document, _FIELDS)
    settings = document.get("settings")
    if not isinstance(settings, dict | None):
        raise _check.refuse("settings", "an object", settings)
    messages = document.get("messages")
    if not isinstance(messages, list):
        raise _check.refuse("messages", "a list", messages)
    has_system = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == "system"
    first_question = 1 if has_system else 0
    return Conversation(
        adapter=_optional_text("adapter", document.get("adapter")),
        system=_content(messages, 0, "system") if has_system else None,
        settings=checked(settings or {}),
        turns=tuple(_turn(messages, index) for index in range(first_question, len(messages), 2)),
    )


def _turn(messages: list[Any], index: int) -> Turn:
    content = _message(messages, index, "user").get("content")
    question, images = split_content(f"messages[{index}].content", content)
    if index + 1 == len(messages):
        raise LorakitError(f"messages[{index}] has no answer. Remove it, or add one.")
    answer = _content(messages, index + 1, "assistant")
    adapter = _optional_text(f"messages[{index + 1}].adapter", messages[index + 1].get("adapter"))
    reasoning = _optional_text(f"messages[{index + 1}].reasoning", messages[index + 1].get("reasoning"))
    return Turn(question, answer, adapter, images, reasoning)


def _content(messages: list[Any], index: int, role: str) -> str:
    return _check.text(f"messages[{index}].content", _message(messages, index, role).get("content"))


def _message(messages: list[Any], index: int, role: str) -> dict[str, Any]:
    name = f"messages[{index}]"
    message = messages[index]
    if not isinstance(message, dict):
        raise _check.refuse(name, "an object with a role and a content", message)
    if message.get("role") != role:
        raise _check.refuse(f"{name}.role", repr(role), message.get("role"))
    _check.names("message field", message, _ANSWER_FIELDS if role == "assistant" else _MESSAGE_FIELDS)
    return message


def _optional_text(name: str, value: object) -> str | None:
    return None if value is None else _check.text(name, value)
