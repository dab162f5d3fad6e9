"""Whether an adapter's folder has changed, in any file that affects its answers.

Saving an adapter writes several files one after the other, and nothing marks the end.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lorakit.lora.config import CONFIG_FILE
from lorakit.lora.files import FileStamp, stamp
from lorakit.lora.tasks.files import task_files_in
from lorakit.text.loading import TEXT_FILES

NAMED_TEMPLATES = "additional_chat_templates"

# A trainer mostly writes its next file within this time.
QUIET_SECONDS = 0.1
# After this time without a write, a save has surely ended.
_LONGEST_PAUSE_SECONDS = 60.0


def text_files_in(folder: Path) -> list[str]:
    """Those that hold a tokenizer, chat templates or end tokens, as paths from the folder."""
    names = _list(folder)
    found = [name for name in TEXT_FILES if name in names]
    if NAMED_TEMPLATES in names:
        templates = sorted(_list(folder / NAMED_TEMPLATES))
        found += [f"{NAMED_TEMPLATES}/{name}" for name in templates if name.endswith(".jinja")]
    return found


def _list(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208  (several times as fast, and a request may be waiting)
    except OSError:
        return []


@dataclass(frozen=True)
class FolderState:
    weights_path: Path
    weights: FileStamp | None
    config: FileStamp | None
    text_files: Mapping[str, FileStamp | None]  # with those of labels and pooling

    @classmethod
    def of(cls, weights_path: Path) -> Self:
        folder = weights_path.parent
        names = [*text_files_in(folder), *task_files_in(folder)]
        text_files = {name: stamp(folder / name) for name in names}
        return cls(weights_path, stamp(weights_path), stamp(folder / CONFIG_FILE), text_files)

    def now(self) -> Self:
        return self.of(self.weights_path)

    @property
    def is_recent(self) -> bool:
        """Whether more files of the same save may yet follow."""
        return self._seconds_since_a_write() < _LONGEST_PAUSE_SECONDS

    def wait_for_quiet(self) -> None:
        remaining = QUIET_SECONDS - self._seconds_since_a_write()
        if remaining > 0:
            time.sleep(min(remaining, QUIET_SECONDS))  # a file server's clock may be ahead of ours

    def was_incomplete(self, later: Self) -> bool:
        """Whether `later` shows that this state was an unfinished save, and not a whole one that was replaced."""
        if later.weights == self.weights or later.text_files.keys() - self.text_files.keys():
            return True
        # New weights begin a new save, unless this state was a mix of two, which a copy can make in any order.
        times = self._write_times()
        return self.config is None or self.weights is None or max(times) - min(times) > QUIET_SECONDS

    def _seconds_since_a_write(self) -> float:
        return time.time() - max(self._write_times(), default=0.0)

    def _write_times(self) -> list[float]:
        stamps = (self.weights, self.config, *self.text_files.values())
        return [each.changed for each in stamps if each]
