"""Keeps symbolic links from leading out of the folders that a server may read."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorakit.base.errors import AdapterError, first_line
from lorakit.lora.folder_state import text_files_in
from lorakit.lora.tasks.files import task_files_in


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise for a loop of links


def is_inside(path: Path, real_folders: Sequence[Path]) -> bool:
    real = real_path(path)
    return any(real.is_relative_to(folder) for folder in real_folders)


def check_links(folder: Path, real_folders: Sequence[Path]) -> None:
    """Of every file in it, since transformers decides which ones a tokenizer reads."""
    if not is_inside(folder, real_folders):
        raise AdapterError(folder, " is a link that leads out of the adapter folders. Copy the adapter in.")
    try:
        with os.scandir(folder) as entries:
            linked = [Path(entry) for entry in entries if entry.is_symlink() and not entry.is_dir()]
    except OSError as error:
        raise AdapterError(folder, f" cannot be read: {first_line(error)}.") from None
    names = [*text_files_in(folder), *task_files_in(folder)]
    in_subfolders = [folder / name for name in names if "/" in name]
    if not all(is_inside(path, real_folders) for path in (*linked, *in_subfolders)):
        raise AdapterError(folder, " has a link that leads out of the adapter folders. Copy the file in.")
