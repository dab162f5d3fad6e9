"""What a Trainer recorded beside a checkpoint."""

import pickletools
import re
import zipfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.base.files import MAX_JSON_BYTES, read_json

_STEP = re.compile(r"\b(?:checkpoint|step)[-_]?(\d{1,18})$")
_BOOLEANS = {"NEWTRUE": True, "NEWFALSE": False}


@dataclass(frozen=True)
class LoggedLoss:
    """The arguments on which a run's eval_loss depends. None where the run does not say."""

    batch_size: int | None
    max_length: int | None
    assistant_only: bool | None
    completion_only: bool | None


def step_of(name: str, folder: Path | None) -> int | None:
    for text in (name, folder.name if folder else ""):
        if match := _STEP.search(text):
            return int(match[1])
    step = _state(folder).get("global_step")
    return step if isinstance(step, int) else None


def logged_loss(folder: Path | None) -> LoggedLoss | None:
    """None if the run made no evaluations of its own."""
    history = _state(folder).get("log_history")
    if folder is None or not isinstance(history, list):
        return None
    keys = {key for entry in history if isinstance(entry, dict) for key in entry}
    if not any(key.startswith("eval_") and key.endswith("_loss") for key in keys):
        return None
    arguments = _plain_arguments(folder / "training_args.bin")
    return LoggedLoss(
        batch_size=arguments.get("per_device_eval_batch_size"),
        max_length=arguments.get("max_length"),
        assistant_only=arguments.get("assistant_only_loss"),
        completion_only=arguments.get("completion_only_loss"),
    )


def _state(folder: Path | None) -> dict[str, Any]:
    try:
        return read_json(folder / "trainer_state.json") if folder else {}
    except AdapterError:
        return {}


def _plain_arguments(path: Path) -> dict[str, Any]:
    """Those that are true, false or a positive whole number.

    The file is a pickle, which could run code. So it is only searched, and never loaded.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            (member,) = (member for member in archive.namelist() if member.endswith("data.pkl"))
            with archive.open(member) as file:
                pickled = file.read(MAX_JSON_BYTES)
        operations = [(code.name, value) for code, value, _ in pickletools.genops(pickled)]
    except (OSError, ValueError, zipfile.BadZipFile):
        return {}

    # What puts a name in the pickle's memo may stand between it and its value.
    operations = [each for each in operations if "PUT" not in each[0] and each[0] != "MEMOIZE"]
    arguments: dict[str, Any] = {}
    for (_, name), (code, value) in pairwise(operations):
        if not isinstance(name, str):
            continue
        if code in _BOOLEANS:
            arguments[name] = _BOOLEANS[code]
        elif code.startswith("BININT") and isinstance(value, int) and value > 0:
            arguments[name] = value
    return arguments
