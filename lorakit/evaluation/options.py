"""The options of an evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.declaration import Settings, ValueType, setting
from lorakit.base.errors import LorakitError
from lorakit.base.settings import CHAT_SETTINGS
from lorakit.base.value_types import BOOLEAN, TEXT, choice, whole

# What a column can mean, under the name that TRL gives it.
COLUMNS = (
    "prompt",
    "completion",
    "messages",
    "chosen",
    "rejected",
    "text",
    "label",
    "system",
    "tools",
    "images",
    "chat_template_kwargs",
    "id",
)


class EvaluationError(LorakitError, ValueError):
    """Data, a metric or an option that an evaluation cannot use."""


def _parse_columns(check: Checker, name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise check.refuse(name, "a dict such as {'prompt': 'question'}", value)
    for meaning, column in value.items():
        if meaning not in COLUMNS and column in COLUMNS:
            raise check.error(
                f"{name} has the meaning first, and then your column: {column}={meaning}.",
            )
    check.names("column", map(str, value), COLUMNS)
    return {meaning: check.text(f"The column for {meaning}", column) for meaning, column in value.items()}


@dataclass(frozen=True)
class EvaluationOptions(Settings):
    error = EvaluationError
    noun = "option"

    columns: Mapping[str, str] = setting(
        {},
        ValueType(_parse_columns, "Mapping[str, str]"),
        "The data's own names for the columns that it does not name as TRL does.",
    )
    chat: bool | None = setting(
        None,
        BOOLEAN,
        "Put a prompt and an answer that are plain text through the chat template.",
        shown="only with a system message, or for a text and its label",
    )
    system: str | None = setting(
        None,
        TEXT,
        "The system message of the rows that have none.",
    )
    chat_template_kwargs: Any = setting(
        None,
        CHAT_SETTINGS["chat_template_kwargs"].value_type,
        "Variables for the chat template. A row's own override them.",
    )
    limit: int | None = setting(
        None,
        whole(1),
        "Read only this many rows from the start.",
        shown="all",
    )
    skip_bad_rows: bool = setting(
        False,
        BOOLEAN,
        "Leave out the rows that cannot be scored, and list them in the report.",
    )
    loss_on: str = setting(
        "answers",
        choice("answers", "last", "all"),
        "Which tokens the loss covers: answers (every assistant turn, or the completion), last (only the last turn), "
        "or all (the prompt too).",
    )
    eval_batch_size: int | None = setting(
        None,
        whole(0),
        "Average the loss over batches of this many rows, as a Trainer does. 0 weighs every token the same.",
        shown="that of the training run if it logged an eval_loss, or else 0",
    )
    max_length: int | None = setting(
        None,
        whole(2),
        "Leave the tokens of a row beyond this many out of the loss, as TRL's max_length does.",
        shown="no limit",
    )
    outputs: bool = setting(
        False,
        BOOLEAN,
        "Write out every answer. Without this or a metric, an answer ends as soon as it cannot match.",
    )
    max_tokens: int | None = setting(
        None,
        whole(1),
        "The most tokens of an answer.",
        shown="512, or twice those of a longer expected answer",
    )
    stop: tuple[str, ...] = setting(
        (),
        CHAT_SETTINGS["stop"].value_type,
        "End an answer when it has one of these strings.",
    )
    rank_by: str = setting(
        "loss",
        TEXT,
        "The figure that picks the best: loss, exact, prefers_chosen, reward_accuracy, or a metric's name.",
    )
    progress: bool = setting(
        True,
        BOOLEAN,
        "Show a progress bar on standard error once a run has taken two seconds.",
    )
