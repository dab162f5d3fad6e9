"""Reads weight files, within limits that are far above any real use."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from lorakit.base.errors import AdapterError, describe_damage
from lorakit.base.files import check_size

MAX_WEIGHTS_BYTES = 32 * 2**30
MAX_HEADER_BYTES = 16 * 2**20
_CORNER_LENGTH = 256

Tensors = dict[str, torch.Tensor]
Shapes = dict[str, list[int]]


class FileStamp(NamedTuple):
    """Changes whenever a file does."""

    inode: int
    size: int
    modified: float
    changed: float  # unlike `modified`, no copying tool can set this back


def stamp(path: Path) -> FileStamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return FileStamp(status.st_ino, status.st_size, status.st_mtime, status.st_ctime)


def is_pickle(path: Path) -> bool:
    return path.suffix != ".safetensors"


def read_shapes(path: Path) -> Shapes:
    """From the header alone, for safetensors."""
    if is_pickle(path):
        return shapes_of(read_tensors(path))
    with _open(path) as file:
        return {key: file.get_slice(key).get_shape() for key in file.offset_keys()}


def shapes_of(tensors: Tensors) -> Shapes:
    return {key: list(tensor.shape) for key, tensor in tensors.items()}


def read_tensors(path: Path) -> Tensors:
    before = stamp(path)
    if is_pickle(path):
        tensors = _read_pickle(path)
    else:
        with _open(path) as file:
            tensors = file.get_tensors()
    if stamp(path) != before:
        raise AdapterError(path, " changed while it was read, so it may be half-written. Try again.")
    return tensors


def read_corners(path: Path) -> Tensors:
    """The start of the first row of each tensor, in float32."""
    corners = {}
    with _open(path, backend="mmap") as file:  # "pread" would read every tensor whole
        for key in file.offset_keys():
            tensor = file.get_slice(key)
            shape = tensor.get_shape()
            if shape and 0 not in shape:
                row = tensor[:] if len(shape) == 1 else tensor[:1]
                corners[key] = row.flatten()[:_CORNER_LENGTH].to(torch.float32, copy=True)
    return corners


@contextmanager
def _open(path: Path, backend: str = "pread") -> Iterator[Any]:
    """Not mapped by default: a trainer that rewrites a mapped file would kill this process with SIGBUS."""
    try:
        check_size(path, MAX_WEIGHTS_BYTES)
        _check_header_size(path)
        with safe_open(path, "pt", backend=backend) as file:
            yield file
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise AdapterError(describe_damage(path, error)) from None


def _check_header_size(path: Path) -> None:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    # A header that would end beyond the file is damage instead.
    if MAX_HEADER_BYTES < header_bytes < path.stat().st_size:
        limit = MAX_HEADER_BYTES // 2**20
        raise AdapterError(path, f" has a header over the limit of {limit} MiB. Is it an adapter?")


def _read_pickle(path: Path) -> Tensors:
    content = _unpickle(path)
    if not _is_dict_of_tensors(content):
        raise AdapterError(path, " is not a dict of tensors, so it is not an adapter's weights.")
    # A view can claim far more elements than the file holds.
    if sum(tensor.nbytes for tensor in content.values()) > MAX_WEIGHTS_BYTES:
        raise AdapterError(path, f" unpacks to more than the limit of {MAX_WEIGHTS_BYTES // 2**20} MiB.")
    return {key: tensor.detach().contiguous() for key, tensor in content.items()}


def _unpickle(path: Path) -> Any:
    try:
        check_size(path, MAX_WEIGHTS_BYTES)
        with warnings.catch_warnings(action="ignore"):  # about pickle protocols
            return torch.load(path, map_location="cpu", weights_only=True)
    except AdapterError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and _holds_objects(path):
            cure = "Save it as safetensors."
            raise AdapterError(path, f" holds code or objects beside tensors, and is not loaded. {cure}") from None
        raise AdapterError(describe_damage(path, error)) from None


def _holds_objects(path: Path) -> bool:
    try:
        return bool(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except Exception:  # as above
        return False


def _is_dict_of_tensors(content: object) -> bool:
    return isinstance(content, dict) and all(
        isinstance(key, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
        for key, value in content.items()
    )
