"""The tensors of a base model, read one at a time so that only the packed copy stays in memory."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorakit.base.errors import Detail, ModelError, describe_damage, first_line
from lorakit.base.hub import Repository

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# By safetensors' names.
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class _StoredTensor:
    path: Path  # absolute, since rows are read again when the working folder may be another
    key: str
    dtype: str


class Checkpoint:
    """`rename` gives, for a key in the files, the one that the tensor is asked for by."""

    def __init__(self, repository: Repository, rename: Callable[[str], str] = str) -> None:
        self._label = repository.label
        self._tensors: dict[str, _StoredTensor] = {}
        self._stamps: dict[Path, tuple[int, int] | None] = {}
        elements: Counter[str] = Counter()
        for path in weight_files(repository):
            self.folder = path.parent
            self._stamps[path.absolute()] = _stamp(path)
            with open_weights(path) as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    stored = _StoredTensor(path.absolute(), key, header.get_dtype())
                    self._tensors[rename(key)] = stored
                    elements[stored.dtype] += math.prod(header.get_shape())
        commonest = elements.most_common(1)[0][0] if elements else "F32"
        self.main_dtype = _DTYPES.get(commonest, torch.float32)

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def shape_of(self, key: str) -> list[int]:
        stored = self._tensors[key]
        with open_weights(stored.path) as file:
            return list(file.get_slice(stored.key).get_shape())

    def is_renamed(self, key: str) -> bool:
        return key in self and self._tensors[key].key != key

    def read(self, key: str, *shape: int) -> torch.Tensor:
        if key not in self:
            raise self._error(f"lacks the tensor {key}. Is it a causal language model?")
        stored = self._tensors[key]
        if stored.dtype not in _DTYPES:
            raise self._error(f"stores {key} as {stored.dtype}, which is not supported.")
        with open_weights(stored.path) as file:
            tensor: torch.Tensor = file.get_tensor(stored.key)
        if tensor.shape != shape:
            found = list(tensor.shape)
            raise self._error(
                f"has {key} of shape {found}, but its config.json says {list(shape)}.",
            )
        return tensor

    def is_unchanged(self, key: str) -> bool:
        """Whether the tensor's file is still the one that was opened."""
        path = self._tensors[key].path
        return _stamp(path) == self._stamps[path]

    def read_rows(self, key: str, first: int, count: int) -> torch.Tensor:
        stored = self._tensors[key]
        # Mapped only for this copy. "pread" would read the whole tensor for each run of its rows.
        with open_weights(stored.path, backend="mmap") as file:
            rows: torch.Tensor = file.get_tensor(stored.key)[first : first + count].clone()
        return rows

    def _error(self, problem: str) -> ModelError:
        return ModelError(self._label, f" {problem}")


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@contextmanager
def open_weights(path: Path, backend: str = "pread") -> Iterator[Any]:
    """Not mapped by default, which would double the resident weights."""
    try:
        with safe_open(path, "pt", backend=backend) as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(describe_damage(path, error)) from None


def weight_files(repository: Repository) -> Iterator[Path]:
    single = repository.file(_SINGLE_FILE)
    if single:
        yield single
        return
    for name in _shard_names(repository):
        shard = repository.file(name)
        if shard is None:
            raise ModelError(
                repository.label,
                f" lacks the shard {name}. Save or download it again.",
            )
        yield shard


def _shard_names(repository: Repository) -> list[str]:
    index = repository.file(_INDEX_FILE)
    if index is None:
        raise ModelError(
            repository.label,
            f" has no {_SINGLE_FILE}. Pickled weights (.bin) are not supported: "
            "load them in transformers and call save_pretrained.",
        )
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return sorted(set(weight_map.values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = Detail(first_line(error))
        raise ModelError(index, " is not a valid index of shards (", cause, ").") from None
