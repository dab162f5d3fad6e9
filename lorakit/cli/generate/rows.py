"""From a row of a file to a request. A row of a dataset also has the right answer, which the model must not see."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from typing import Any, TypeAlias

from lorakit.base.dataset_fields import (
    as_list,
    clean_messages,
    from_json_text,
    is_assistant,
    is_list_of_objects,
    split_off_answer,
    starts_with_system,
    stored_image,
    text_of,
    without_padding,
)
from lorakit.base.errors import RequestError
from lorakit.base.json_rows import NotJson, is_conversation
from lorakit.base.settings import CHAT_SETTINGS

Fields: TypeAlias = dict[str, Any]

_SHAPE = 'A line must be a JSON object with either "prompt" or "messages".'
# Above "num_tokens" to "max_tokens" and "step" to "stop", which are ordinary columns.
_NEAR_MISS_LIKENESS = 0.82
# What other programs call a setting. Copied to `extra`, it would leave the answer wrong without a word.
_OTHER_NAMES = {
    "adapter_id": "adapter",
    "adapter_name": "adapter",
    "lora": "adapter",
    "lora_name": "adapter",
    "enable_thinking": "chat_template_kwargs",
    "guided_choice": "choice",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "do_sample": "temperature",
    "temp": "temperature",
    "max_completion_tokens": "max_tokens",
    "max_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "response_format": "json_schema",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "system_message": "system",
    "system_prompt": "system",
}
# Datasets often have these, though they are near misses of "choice" and "min_tokens".
_ORDINARY_COLUMN = re.compile(r"choices|choice_?[a-e\d]|i?n_tokens")
_ENDINGS = frozenset({"continue_final_message", "add_generation_prompt"})


@dataclass(frozen=True)
class Row:
    prompt: Any = None
    settings: Fields = field(default_factory=dict)  # the row's own, over those of the flags
    is_chat: bool = True
    copied: Fields = field(default_factory=dict)  # to the answer: id, expected and extra
    has_plain_completion: bool = False
    error: str | None = None


def parse_row(value: object, shared: Fields, raw: bool) -> Row:
    """`shared` has the settings of the flags. A bad row gives a `Row` with an error, and with its id if it has one."""
    copied: Fields = {}
    try:
        columns = _columns_of(value)
        if "id" in columns:
            copied["id"] = columns.pop("id")
        return _row_of(columns, copied, shared, raw)
    except RequestError as error:
        return Row(copied=copied, error=str(error))
    except RecursionError:
        return Row(copied=copied, error="The line is nested too deeply.")


def _columns_of(value: object) -> Fields:
    if isinstance(value, NotJson):
        raise RequestError(f"The line is not JSON ({value.reason}). Put each request on one line.")
    if isinstance(value, str):
        return {"prompt": value}
    if is_conversation(value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise RequestError(_SHAPE)
    return dict(value)


def _row_of(columns: Fields, copied: Fields, shared: Fields, raw: bool) -> Row:
    prompt, is_messages = _take_prompt(columns)
    has_completion = columns.get("completion") is not None
    has_plain_completion = has_completion and isinstance(prompt, str) and not is_messages

    own = _take_settings(columns)
    settings = dict(shared)
    if own.keys() & _ENDINGS:  # together they say one thing, so the row's replace those of the flags
        settings = _without(settings, _ENDINGS)
    settings |= own

    answer: list[Fields] = []
    if is_list_of_objects(prompt):
        prompt = clean_messages(prompt)
        says_how_it_ends = settings.get("continue_final_message") or "add_generation_prompt" in settings
        if not says_how_it_ends and has_completion and not is_messages and is_assistant(prompt[-1]):
            settings["continue_final_message"] = True  # as TRL trains on such a row
        elif not says_how_it_ends:
            prompt, answer = split_off_answer(prompt)
    copied |= _take_expected(columns, answer)

    if columns:
        copied["extra"] = columns
    _refuse_misnamed_settings(columns)

    is_chat = is_messages or is_list_of_objects(prompt) or bool(answer) or (isinstance(prompt, str) and not raw)
    if not is_chat:
        settings = _without(settings, _ENDINGS - own.keys())
    if "system" not in own and (not is_chat or starts_with_system(prompt)):
        settings.pop("system", None)
    return Row(prompt, settings, is_chat, copied, has_plain_completion)


def _without(settings: Fields, names: Collection[str]) -> Fields:
    return {name: value for name, value in settings.items() if name not in names}


def _take_prompt(columns: Fields) -> tuple[Any, bool]:
    """The prompt, and whether it was given as messages. A table has null in a column that a row does not use."""
    prompt = columns.pop("prompt", None)
    messages = columns.pop("messages", None)
    if messages is None and prompt is None and is_list_of_objects(columns.get("conversations")):
        messages = columns.pop("conversations")
    if messages is None:
        if prompt is None:
            found = f" This one has {', '.join(map(repr, columns))[:200]}." if columns else ""
            raise RequestError(_SHAPE + found)
        return prompt, False

    messages = from_json_text(messages)
    if prompt is not None:
        if not _repeats_part_of(messages, prompt):
            raise RequestError('The line has both "prompt" and "messages", and they differ. Keep one.')
        columns["prompt"] = prompt
    return messages, True


def _repeats_part_of(messages: object, prompt: object) -> bool:
    """Many datasets have the question in a column of its own too."""
    if not isinstance(messages, list) or not is_list_of_objects(messages):
        return False
    if isinstance(prompt, list):
        return messages[: len(prompt)] == prompt
    return any(text_of(message).strip() == str(prompt).strip() for message in messages)


def _take_expected(columns: Fields, answer: list[Fields]) -> Fields:
    completion = columns.pop("completion", None)
    if is_list_of_objects(completion):
        messages = clean_messages(completion)
        answer = list(takewhile(is_assistant, messages))
        if len(answer) < len(messages):  # it goes on after a tool's reply, and only its first turn can be compared
            columns["completion"] = completion
    elif completion is not None:
        return {"expected": completion}
    if not answer:
        return {"expected": columns.pop("expected")} if "expected" in columns else {}

    expected: Fields = {"expected": "\n".join(filter(None, map(text_of, answer)))}
    calls = [call for message in answer for call in as_list(message.get("tool_calls", []))]
    if calls:
        expected["expected_tool_calls"] = calls
    return expected


def _take_settings(columns: Fields) -> Fields:
    """Null means "not given", except that a null adapter is the base."""
    if columns.get("images") is None and "image" in columns:  # TRL reads either
        columns["images"] = columns.pop("image")
    given = {name: columns.pop(name) for name in CHAT_SETTINGS if name in columns}
    settings = {name: value for name, value in given.items() if value is not None or name == "adapter"}
    if "tools" in settings:
        settings["tools"] = without_padding(from_json_text(settings["tools"]))
    variables = settings.get("chat_template_kwargs")
    if isinstance(variables, dict):  # `datasets` gives each row the variables that any has, as null
        settings["chat_template_kwargs"] = {name: value for name, value in variables.items() if value is not None}
        if not settings["chat_template_kwargs"]:
            del settings["chat_template_kwargs"]
    if "images" in settings:
        settings["images"] = [stored_image(image) for image in as_list(settings["images"])]
    return settings


def _refuse_misnamed_settings(columns: Fields) -> None:
    for name, value in columns.items():
        if value is None:
            continue
        if meant := _setting_like(name):
            raise RequestError(
                f"The setting {name!r} is not supported. Did you mean {meant!r}? "
                "If it is a column of your own, give it another name."
            )


@lru_cache(maxsize=1024)  # the rows of a file have the same columns
def _setting_like(column: str) -> str | None:
    name = column[:200].strip().lower().replace("-", "_").replace(" ", "_")
    if _ORDINARY_COLUMN.fullmatch(name):
        return None
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    for index in range(len(name) - 1):  # two letters swapped, which difflib counts heavily in a short word
        swapped = name[:index] + name[index + 1] + name[index] + name[index + 2 :]
        if swapped in CHAT_SETTINGS:
            return swapped
    nearest = difflib.get_close_matches(name, CHAT_SETTINGS, n=1, cutoff=_NEAR_MISS_LIKENESS)
    return nearest[0] if nearest else None
