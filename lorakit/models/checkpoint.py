"""The tensors of a base model, read one at a time so that only the packed copy stays in memory."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorakit.base.errors import ModelError, describe_damage, first_line
from lorakit.base.hub import Repository

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    def __init__(self, repository: Repository, rename: Callable[[str], str] = str) -> None:
        self._name = repository.name
        self._files: dict[str, tuple[Path, str]] = {}  # with the key that it has there
        self._dtypes: dict[str, str] = {}
        elements: Counter[str] = Counter()
        for path in _weight_files(repository):
            self.folder = path.parent
            with _open(path) as file:
                for stored_key in file.keys():  # noqa: SIM118
                    key, part = rename(stored_key), file.get_slice(stored_key)
                    self._files[key] = path.absolute(), stored_key  # int8 reads rows again, long after
                    self._dtypes[key] = part.get_dtype()
                    elements[self._dtypes[key]] += math.prod(part.get_shape())
        self.main_dtype = _DTYPES.get(max(elements, key=elements.__getitem__, default=""), torch.float32)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def read(self, key: str, *shape: int) -> torch.Tensor:
        if key not in self:
            raise ModelError(f"{self._name} lacks the tensor {key}. Is it a causal language model?")
        if self._dtypes[key] not in _DTYPES:
            raise ModelError(f"{self._name} stores {key} as {self._dtypes[key]}, which is not supported.")
        path, stored_key = self._files[key]
        with _open(path) as file:
            tensor: torch.Tensor = file.get_tensor(stored_key)
        if tensor.shape != shape:
            raise ModelError(
                f"{self._name} has {key} of shape {list(tensor.shape)}, but its config.json says {list(shape)}."
            )
        return tensor

    def read_rows(self, key: str, first: int, count: int) -> torch.Tensor:
        path, stored_key = self._files[key]
        with _open(path) as file:
            rows: torch.Tensor = file.get_slice(stored_key)[first : first + count]
        return rows


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt", backend="pread") as file:  # a mapping would double the resident weights
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(describe_damage(path, error)) from None


def _weight_files(repository: Repository) -> Iterator[Path]:
    if single := repository.file(_SINGLE_FILE):
        yield single
        return
    index = repository.file(_INDEX_FILE)
    if index is None:
        raise ModelError(
            f"{repository.name} has no {_SINGLE_FILE}. Pickled weights (.bin) are not supported: "
            "load them in transformers and call save_pretrained."
        )
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is not a valid index of shards ({first_line(error)}).") from None
    for name in names:
        shard = repository.file(name)
        if shard is None:
            raise ModelError(f"{repository.name} lacks the shard {name}. Save or download it again.")
        yield shard
