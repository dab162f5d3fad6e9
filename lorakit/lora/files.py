"""Reads an adapter's files, within limits that are far above any real use."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorakit.base.errors import AdapterError, describe_damage
from lorakit.base.files import check_size

MAX_WEIGHTS_BYTES = 32 * 2**30
MAX_HEADER_BYTES = 16 * 2**20

Tensors = dict[str, torch.Tensor]
Shapes = dict[str, list[int]]


def read_shapes(path: Path) -> Shapes:
    """From the header alone, for safetensors."""
    if path.suffix != ".safetensors":
        return shapes_of(read_tensors(path))
    with _open(path) as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def shapes_of(tensors: Tensors) -> Shapes:
    return {key: list(tensor.shape) for key, tensor in tensors.items()}


def read_tensors(path: Path) -> Tensors:
    before = stamp(path)
    if path.suffix == ".safetensors":
        with _open(path) as file:
            tensors: Tensors = file.get_tensors()
    else:
        tensors = _read_pickle(path)
    if stamp(path) != before:
        raise AdapterError(path, " changed while it was read, so it may be half-written. Try again.")
    return tensors


def stamp(path: Path) -> tuple[int, ...] | None:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        check_size(path, MAX_WEIGHTS_BYTES)
        with path.open("rb") as raw:
            header_bytes = int.from_bytes(raw.read(8), "little")
        if MAX_HEADER_BYTES < header_bytes < path.stat().st_size:  # beyond the file, it is damage instead
            raise AdapterError(
                path, f" has a header over the limit of {MAX_HEADER_BYTES // 2**20} MiB. Is it an adapter?"
            )
        # Not mapped: a trainer that rewrites a mapped file would kill this process with SIGBUS.
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise AdapterError(describe_damage(path, error)) from None


def _read_pickle(path: Path) -> Tensors:
    try:
        check_size(path, MAX_WEIGHTS_BYTES)
        with warnings.catch_warnings(action="ignore"):  # about pickle protocols
            content = torch.load(path, map_location="cpu", weights_only=True)
    except AdapterError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise AdapterError(
                path, " holds code or objects beside tensors, and is not loaded. Save it as safetensors."
            ) from None
        raise AdapterError(describe_damage(path, error)) from None
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
        for key, value in content.items()
    ):
        raise AdapterError(path, " is not a dict of tensors, so it is not an adapter's weights.")
    # A view can claim far more elements than the file holds.
    if sum(tensor.nbytes for tensor in content.values()) > MAX_WEIGHTS_BYTES:
        raise AdapterError(path, f" unpacks to more than the limit of {MAX_WEIGHTS_BYTES // 2**20} MiB.")
    return {key: tensor.detach().contiguous() for key, tensor in content.items()}
