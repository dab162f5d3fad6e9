"""From a row in one of TRL's forms to an example."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lorakit.base.dataset_fields import (
    Fields,
    as_list,
    is_assistant,
    split_off_answer,
    stored_image,
    text_of,
    without_padding,
)
from lorakit.base.json_rows import NotJson, is_conversation
from lorakit.evaluation.data.cells import Text, plain_value, structure, text_or_messages
from lorakit.evaluation.data.columns import ColumnNames
from lorakit.evaluation.data.delimited import BrokenRow
from lorakit.evaluation.options import EvaluationError, EvaluationOptions
from lorakit.tracing.prefix_match import common_prefix_length

_IGNORED_LABEL = -100  # of a token that a trainer leaves out of the loss


class ColumnsError(EvaluationError):
    """A row that lacks the columns of every form."""


@dataclass(frozen=True)
class Example:
    prompt: Text | None  # None for a text that is scored whole
    answer: Text  # the completion, the last turn, the chosen answer or the label's name
    rejected: Text | None = None
    is_conversation: bool = False  # so the assistant's earlier turns are answers too
    label: object = None  # as the row has it
    # Of a row that a trainer has tokenised: the tokens, and whether each counts.
    tokenized: tuple[list[int], list[bool]] | None = None
    system: str | None = None
    images: list[object] = field(default_factory=list)
    settings: Fields = field(default_factory=dict)  # for the chat template

    @property
    def question(self) -> str:
        """What a report shows of the prompt."""
        if isinstance(self.prompt, list):
            asked = [message for message in self.prompt if message.get("role") == "user"]
            return text_of((asked or self.prompt)[-1])
        return self.prompt or ""


def parse_example(row: object, options: EvaluationOptions, label_names: list[str]) -> Example:
    names = ColumnNames(options.columns)
    columns = columns_of(row)
    cells = {meaning: plain_value(cell) for meaning, cell in names.pick(columns).items()}
    filled = {meaning: cell for meaning, cell in cells.items() if cell is not None}
    example = _in_form(_choose_form(names, columns, cells, filled), filled, label_names)

    system = filled.get("system") or options.system
    return replace(
        example,
        tokenized=None if example.label is not None else _tokenized(filled),
        system=None if system is None else _plain_text("system", system),
        images=[stored_image(image) for image in as_list(filled.get("images", []))],
        settings=_template_settings(filled, options),
    )


def columns_of(row: Any) -> Mapping[Any, Any]:
    if isinstance(row, NotJson):
        raise EvaluationError(f"It is not JSON ({row.reason}).")
    if isinstance(row, BrokenRow):
        raise EvaluationError(row.reason)
    if is_conversation(row):
        return {"messages": row}
    if not isinstance(row, Mapping):
        raise EvaluationError(f"It is a {type(row).__name__}, and a row must be an object with named columns.")
    return row


def _choose_form(names: ColumnNames, columns: Mapping[Any, Any], cells: Fields, filled: Fields) -> tuple[str, ...]:
    found = ", ".join(map(repr, columns))[:300] or "none"
    if missing := names.missing(columns):
        raise ColumnsError(f"It has no column {missing[0]!r}. Its columns are {found}.")
    forms = names.forms(cells)
    if not forms:
        raise ColumnsError(
            f"Its columns are {found}, and a row needs prompt and completion, messages, chosen and rejected, or text."
        )
    # A table that mixes forms has gaps. But a row that is half in one form must not pass for another.
    begun = set(filled)
    if "messages" in filled:  # many datasets have the question in a column of its own too
        begun.discard("prompt")
    form = next((form for form in forms if begun.intersection(form)), forms[0])
    for meaning in form:
        if meaning not in filled:
            raise EvaluationError(f"Its {names.given.get(meaning, meaning)} is empty.")
    return form


def _in_form(form: tuple[str, ...], cells: Fields, label_names: list[str]) -> Example:
    def read(meaning: str) -> Text:
        return text_or_messages(meaning, cells[meaning])

    match form:
        case ("chosen", "rejected"):
            return _pair(read("prompt") if "prompt" in cells else None, read("chosen"), read("rejected"))
        case ("prompt", "completion"):
            if str(cells.get("label")).lower() == "false":  # TRL's unpaired preferences
                raise EvaluationError("Its label is false, so its completion is an answer to avoid.")
            return Example(read("prompt"), read("completion"))
        case ("messages",):
            return _conversation(read("messages"))
        case ("text", "label"):
            return Example(read("text"), _label_name(cells["label"], label_names), label=cells["label"])
        case ("text",):
            return Example(None, _plain_text("text", cells["text"]))
    return Example(None, "")  # it has only tokens


def _plain_text(name: str, cell: object) -> str:
    text = text_or_messages(name, cell)
    if not isinstance(text, str):
        raise EvaluationError(f"Its {name} must be text, not messages.")
    return text


def _conversation(messages: Text) -> Example:
    if isinstance(messages, str):
        raise EvaluationError("Its messages must be a list of messages, not text.")
    end = len(messages)
    while end > 0 and not is_assistant(messages[end - 1]):  # nothing is scored after the last answer
        end -= 1
    prompt, answer = split_off_answer(messages[:end])
    if not answer:
        raise EvaluationError("Its messages have no turn of the assistant to score.")
    if not prompt:
        raise EvaluationError("Its messages have no question before the assistant's answer.")
    return Example(prompt, answer, is_conversation=True)


def _pair(prompt: Text | None, chosen: Text, rejected: Text) -> Example:
    if type(chosen) is not type(rejected):
        raise EvaluationError("One of chosen and rejected is text, and the other is messages.")
    if chosen == rejected:
        raise EvaluationError("Its chosen and rejected answers are the same.")
    repeats_prompt = isinstance(chosen, list) and not is_assistant(chosen[0])
    if prompt is not None and not repeats_prompt:
        return Example(prompt, chosen, rejected)

    # As in TRL, the prompt is what the two start with, and a space goes with the word after it.
    shared = common_prefix_length(chosen, rejected)
    if chosen[shared - 1 : shared] == " ":
        shared -= 1
    if shared in (0, len(chosen), len(rejected)):
        raise EvaluationError("It has no prompt, and chosen and rejected are not one start with two endings.")
    return Example(chosen[:shared], chosen[shared:], rejected[shared:])


def _label_name(label: object, names: list[str]) -> str:
    if isinstance(label, int) and names:
        if not 0 <= label < len(names):  # a hidden test set has -1
            raise EvaluationError(f"Its label is {label}, and the dataset's are 0 to {len(names) - 1}.")
        return names[label]
    return str(label)


def _tokenized(cells: Fields) -> tuple[list[int], list[bool]] | None:
    if "input_ids" not in cells:
        return None
    tokens = _numbers("input_ids", cells)
    masks = [_numbers(name, cells) for name in ("completion_mask", "assistant_masks") if name in cells]
    if "labels" in cells:
        masks = [[label != _IGNORED_LABEL for label in _numbers("labels", cells)]]
    if any(len(mask) != len(tokens) for mask in masks):
        raise EvaluationError("Its labels or masks differ in length from its input_ids.")
    return tokens, [all(mask[position] for mask in masks) for position in range(len(tokens))]


def _numbers(name: str, cells: Fields) -> list[int]:
    numbers = structure(name, cells[name])
    if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
        raise EvaluationError(f"Its {name} must be a list of whole numbers.")
    return numbers


def _template_settings(cells: Fields, options: EvaluationOptions) -> Fields:
    own = structure("chat_template_kwargs", cells.get("chat_template_kwargs", {}))
    if not isinstance(own, dict):
        raise EvaluationError("Its chat_template_kwargs must be an object.")
    settings = {
        "tools": without_padding(structure("tools", cells.get("tools"))),
        "chat_template_kwargs": {**(options.chat_template_kwargs or {}), **without_padding(own)},
    }
    return {name: value for name, value in settings.items() if value}
