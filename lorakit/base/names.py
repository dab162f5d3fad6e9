"""The name that an adapter gets when the user gives it none."""

import os
from pathlib import Path

from lorakit.base.checks import as_path


def default_name(source: str | os.PathLike[str]) -> str:
    """The last part of its path or hub id, or for a weights file that of its folder."""
    path = Path(os.path.normpath(Path.cwd() / as_path(source)))
    if os.path.isfile(path):  # noqa: PTH113
        return path.parent.name
    if os.path.lexists(path):
        return path.name
    without_revision, _, _ = str(path).partition("@")
    return Path(without_revision).name
