"""A new file or folder, which appears whole or not at all, and never in place of anything that has content."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakit.base.errors import Detail, LorakitError, first_line

# Whoever gives such a name expects one file in that format. Other dots are common in folders' names, as in "v1.2".
_FILE_SUFFIXES = (
    ".gguf",
    ".ggml",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".npz",
    ".onnx",
    ".json",
    ".zip",
    ".tar",
    ".gz",
)


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, which becomes `output` unless the block fails."""
    suffix = output.suffix.lower()
    if suffix in _FILE_SUFFIXES and not os.path.lexists(output):
        raise LorakitError(f"This writes a folder, not a {suffix} file. Give a folder's name.")
    with _staged(output, is_folder=True) as draft:
        draft.mkdir()
        yield draft


@contextmanager
def new_file(output: Path) -> Iterator[Path]:
    """Gives a path to write, which becomes `output` unless the block fails."""
    with _staged(output, is_folder=False) as draft:
        yield draft


@contextmanager
def _staged(output: Path, is_folder: bool) -> Iterator[Path]:
    target = Path(os.path.realpath(output))
    # Beside the target, since a rename cannot cross file systems.
    staging = target.parent / f".lorakit-{secrets.token_hex(4)}.partial"
    draft = staging / "draft"
    try:
        _require_free(target, is_folder)
        staging.mkdir(parents=True)
        yield draft
        _require_free(target, is_folder)  # again, since writing can take minutes
        draft.rename(target)
    except OSError as error:
        raise LorakitError("Cannot write ", output, ": ", Detail(first_line(error)), ".") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _require_free(target: Path, is_folder: bool) -> None:
    is_empty_folder = is_folder and target.is_dir() and not any(target.iterdir())
    if target.exists() and not is_empty_folder:
        kind = "folder" if is_folder else "file"
        raise LorakitError(target, f" already exists, and is not overwritten. Give a new {kind}.")
