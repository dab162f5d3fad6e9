"""What a Trainer recorded beside a checkpoint."""

import pickletools
import re
import zipfile
from itertools import dropwhile
from pathlib import Path
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.base.files import MAX_JSON_BYTES, read_json

_STEP = re.compile(r"\b(?:checkpoint|step)[-_]?(\d{1,18})$")


def step_of(name: str, folder: Path | None) -> int | None:
    for text in (name, folder.name if folder else ""):
        if match := _STEP.search(text):
            return int(match[1])
    step = _state(folder).get("global_step")
    return step if isinstance(step, int) else None


def logged_batch_size(folder: Path | None) -> int | None:
    """That of the run's own evaluations, if it made any. Its eval_loss depends on it."""
    history = _state(folder).get("log_history")
    if folder is None or not isinstance(history, list):
        return None
    keys = {key for entry in history if isinstance(entry, dict) for key in entry}
    if not any(key.startswith("eval_") and key.endswith("_loss") for key in keys):
        return None
    return _argument(folder / "training_args.bin", "per_device_eval_batch_size")


def _state(folder: Path | None) -> dict[str, Any]:
    try:
        return read_json(folder / "trainer_state.json") if folder else {}
    except AdapterError:
        return {}


def _argument(path: Path, name: str) -> int | None:
    """The file is a pickle, which could run code. So it is only searched, and never loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            (member,) = (member for member in archive.namelist() if member.endswith("data.pkl"))
            with archive.open(member) as file:
                pickled = file.read(MAX_JSON_BYTES)
        operations = dropwhile(lambda operation: operation[1] != name, pickletools.genops(pickled))
        next(operations)
        # What puts the name in the pickle's memo may stand between it and its value.
        code, value, _ = next(each for each in operations if "PUT" not in each[0].name and each[0].name != "MEMOIZE")
    except (OSError, ValueError, zipfile.BadZipFile, StopIteration):
        return None
    return value if code.name.startswith("BININT") and isinstance(value, int) and value > 0 else None
