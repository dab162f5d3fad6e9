"""The tensors of a base model, read one at a time so that only the packed copy stays in memory."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorakit.backends.narrow import NarrowWeights
from lorakit.base.errors import Detail, ModelError, describe_damage, first_line
from lorakit.base.hub import Repository
from lorakit.models import stored_rows

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# By safetensors' names.
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Where a module's matrix may be: a quantised one has another name in some formats.
_MATRIX_LEAVES = ("weight", "qweight", "weight_packed")


class UnfitCheckpointError(ModelError):
    """A tensor is missing or wrong. The message names the model and the tensor."""


class WeightFormat(ABC):
    """How a checkpoint's matrices are quantised. The formats are in `formats/`."""

    @abstractmethod
    def read(self, module: "StoredModule") -> NarrowWeights | None:
        """None for a module that is left whole."""

    @property
    def stores_codes(self) -> bool:
        """Whether the files must have a quantised matrix."""
        return True

    def dtype_in_peft(self, module: "StoredModule") -> torch.dtype:
        """What the format's library rounds a quantised module's weights to when DoRA asks for them."""
        return torch.float32


@dataclass(frozen=True)
class _StoredTensor:
    path: Path  # absolute, since rows are read again when the working folder may be another
    key: str
    dtype: str
    shape: list[int]


class Checkpoint:
    """`rename` gives, for a key in the files, the one that the tensor is asked for by."""

    _open: Callable[[Path], Any] | None = None  # within `kept_open`

    def __init__(
        self,
        repository: Repository,
        rename: Callable[[str], str] = str,
        weight_format: WeightFormat | None = None,
    ) -> None:
        self.format = weight_format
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
                    stored = _StoredTensor(path.absolute(), key, header.get_dtype(), header.get_shape())
                    self._tensors[rename(key)] = stored
                    if weight_format is None or _is_whole_matrix(stored):
                        elements[stored.dtype] += math.prod(stored.shape)
        commonest = elements.most_common(1)[0][0] if elements else "F32"
        self.main_dtype = _DTYPES.get(commonest, torch.float32)
        if weight_format and weight_format.stores_codes:
            self._require_codes()

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{leaf}" in self for leaf in _MATRIX_LEAVES)

    def shape_of(self, key: str) -> list[int]:
        return self._find(key).shape

    def dtype_of(self, key: str) -> str:
        """By safetensors' name."""
        return self._find(key).dtype

    def name_in_file(self, key: str) -> str:
        return self._tensors[key].key if key in self else key

    def read(self, key: str, *shape: int) -> torch.Tensor:
        """A tensor that is not quantised."""
        self.check(key, *shape)
        return self.read_any(key)

    def check(self, key: str, *shape: int) -> None:
        """That the tensor is there, with this shape, and is not quantised."""
        if key not in self:
            module, _, leaf = key.rpartition(".")
            if leaf == "weight" and self.has_matrix(module):
                raise self.error(f"has {module} quantised, {self._why_not_quantised()}.")
            raise self.error(f"lacks the tensor {key}. Is it a causal language model?")
        stored = self._tensors[key]
        if stored.dtype not in _DTYPES:
            raise self.error(f"stores {key} as {stored.dtype}, {self._why_not_quantised()}.")
        if stored.shape != list(shape):
            raise self.error(
                f"has {key} of shape {stored.shape}, but its config.json says {list(shape)}.",
            )

    def read_any(self, key: str) -> torch.Tensor:
        """Whatever its type and shape."""
        stored = self._find(key)
        with self.kept_open() as open_file, _errors_of(stored.path):
            tensor: torch.Tensor = open_file(stored.path).get_tensor(stored.key)
        return tensor

    @contextmanager
    def kept_open(self) -> Iterator[Callable[[Path], Any]]:
        """Within this, each file is opened once. That parses its header, which is long where experts are modules."""
        if self._open:
            yield self._open
            return
        with ExitStack() as files:
            self._open = cache(lambda path: files.enter_context(_opened(path)))
            try:
                yield self._open
            finally:
                self._open = None

    def is_unchanged(self, key: str) -> bool:
        """Whether the tensor's file is still the one that was opened."""
        path = self._tensors[key].path
        return _stamp(path) == self._stamps[path]

    def reread(self, key: str) -> torch.Tensor | None:
        """None if there is no such tensor, or its file is gone or holds another model by now."""
        return self.read_any(key) if key in self and self.is_unchanged(key) else None

    def read_rows(self, key: str, first: int, count: int) -> torch.Tensor:
        stored = self._tensors[key]
        return stored_rows.read_rows(stored.path, stored.key, slice(first, first + count))

    def error(self, problem: str) -> ModelError:
        return UnfitCheckpointError(self._label, f" {problem}")

    def _require_codes(self) -> None:
        """Any module may be left whole, so otherwise a full model would pass for the quantised one."""
        matrices = [stored for stored in self._tensors.values() if _is_matrix(stored)]
        if matrices and all(map(_is_whole_matrix, matrices)):
            raise self.error(
                f"does not match its config.json: that has a quantization_config, but {matrices[-1].key} "
                "is not quantised, nor is any other tensor. If it is a full model, remove that field."
            )

    def _find(self, key: str) -> _StoredTensor:
        if key not in self:
            raise self.error(f"lacks the tensor {key}. Save or download it again.")
        return self._tensors[key]

    def _why_not_quantised(self) -> str:
        if self.format is None:
            return "which is not supported without a quantization_config in its config.json"
        return "which is not supported for that module, or not by the format that its config.json names"


@dataclass(frozen=True)
class StoredModule:
    """The tensors of one linear module, by their *leaves*: what follows the module's name."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    dtype: torch.dtype  # that the model runs in
    is_transposed: bool = False  # when it is whole, as GPT-2 has it

    def has_any(self, *leaves: str) -> bool:
        return any(self._key(leaf) in self.checkpoint for leaf in leaves)

    def is_whole(self) -> bool:
        """Whether its weight, if it has one, is a matrix of floats."""
        return not self.has_any("weight") or _is_float_matrix(self.dtype_of("weight"), self.shape_of("weight"))

    def whole(self) -> torch.Tensor:
        if self.is_transposed:
            return self.checkpoint.read(self._key("weight"), self.inputs, self.outputs).T
        return self.checkpoint.read(self._key("weight"), self.outputs, self.inputs)

    def reread(self, first: int, count: int) -> torch.Tensor | None:
        """Some rows of a whole matrix, unless its file is gone or holds another model by now."""
        key = self._key("weight")
        return self.checkpoint.read_rows(key, first, count) if self.checkpoint.is_unchanged(key) else None

    def shape_of(self, leaf: str) -> list[int]:
        return self.checkpoint.shape_of(self._key(leaf))

    def dtype_of(self, leaf: str) -> str:
        return self.checkpoint.dtype_of(self._key(leaf))

    def read(self, leaf: str, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None) -> torch.Tensor:
        """A single number may be stored in any shape."""
        tensor = self.checkpoint.read_any(self._key(leaf))
        if tensor.dtype not in dtypes:
            expected = str(dtypes[0]).removeprefix("torch.")
            raise self.damaged(leaf, f"is {str(tensor.dtype).removeprefix('torch.')}, not {expected}")
        if shape is None or list(tensor.shape) == list(shape):
            return tensor
        if tensor.numel() == math.prod(shape) == 1:
            return tensor.reshape(tuple(shape))
        raise self.damaged(leaf, f"has the shape {list(tensor.shape)}, where {list(shape)} is needed")

    def damaged(self, leaf: str, problem: str) -> ModelError:
        key = self.checkpoint.name_in_file(self._key(leaf))
        return self.checkpoint.error(f"is damaged, or does not match its config.json: {key} {problem}.")

    def _key(self, leaf: str) -> str:
        return f"{self.name}.{leaf}"


def _is_matrix(stored: _StoredTensor) -> bool:
    return stored.key.rpartition(".")[2] in _MATRIX_LEAVES and len(stored.shape) == 2


def _is_whole_matrix(stored: _StoredTensor) -> bool:
    return stored.key.endswith(".weight") and _is_float_matrix(stored.dtype, stored.shape)


def _is_float_matrix(dtype: str, shape: list[int]) -> bool:
    """bitsandbytes may store its codes as one column of floats."""
    return dtype in _DTYPES and len(shape) == 2 and shape[1] > 1


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    with _errors_of(path), _opened(path) as file:
        yield file


def _opened(path: Path) -> Any:
    """Not mapped, which would double the resident weights."""
    return safe_open(path, "pt", backend="pread")


@contextmanager
def _errors_of(path: Path) -> Iterator[None]:
    try:
        yield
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
