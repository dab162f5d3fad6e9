"""Which checkpoint of a training folder is meant."""

import os
import re
from pathlib import Path, PureWindowsPath

from lorakit.base.errors import AdapterError
from lorakit.base.files import read_json
from lorakit.lora.config import CONFIG_FILE

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def holds_adapter(folder: Path) -> bool:
    return has_own_adapter(folder) or bool(checkpoints_in(folder))


def choose_checkpoint(folder: Path) -> tuple[Path, str | None]:
    """The folder to read, and for a checkpoint a sentence on why it is that one."""
    checkpoints = [] if has_own_adapter(folder) else checkpoints_in(folder)
    if not checkpoints:
        return folder, None
    best = _best_checkpoint(folder, checkpoints)
    chosen = best or checkpoints[-1]
    reason = "best_model_checkpoint" if best else "latest"
    return chosen, f"{folder} is a training folder: using {chosen.name}, its {reason}."


def has_own_adapter(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG_FILE)  # noqa: PTH113  (Path's own raises for a name that is too long)


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first. PEFT writes the config last, so a folder without one is still being saved."""
    try:
        entries = list(folder.iterdir())
    except (OSError, ValueError):
        return []
    numbered = []
    for entry in entries:
        match = _CHECKPOINT.fullmatch(entry.name)
        if match and has_own_adapter(entry):
            numbered.append((int(match[1]), entry))
    return [entry for _, entry in sorted(numbered)]


def _best_checkpoint(folder: Path, checkpoints: list[Path]) -> Path | None:
    # The newest state knows best. The very newest checkpoint may not have its own yet.
    for holder in (folder, *reversed(checkpoints)):
        try:
            state = read_json(holder / "trainer_state.json")
        except AdapterError:
            continue
        # The path is from the machine that trained it. A Windows path takes both kinds of slash.
        best = folder / PureWindowsPath(str(state.get("best_model_checkpoint"))).name
        return best if best in checkpoints else None
    return None
