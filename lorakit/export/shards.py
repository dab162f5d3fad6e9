"""Reads and writes a model's safetensors files a few rows at a time, so that no shard is ever in memory."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lorakit.base.errors import ModelError
from lorakit.models.checkpoint import open_weights
from lorakit.models.stored_rows import read_rows

_ELEMENTS_AT_ONCE = 2**20
# By safetensors' names. Some checkpoints hold masks and positions beside their weights.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_HEADER_ALIGNMENT = 8


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, rows: slice | None = None) -> torch.Tensor:
        if rows is not None:
            return read_rows(self.path, self.key, rows)
        with open_weights(self.path) as file:
            whole: torch.Tensor = file.get_tensor(self.key)
        return whole

    def parts(self) -> Iterator[torch.Tensor]:
        if len(self.shape) < 2:
            yield self.read()
            return
        for rows in row_slices(self.shape):
            yield self.read(rows)


@dataclass(frozen=True)
class PlannedTensor:
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[torch.Tensor]]  # its rows in order, of any type

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    rows, *rest = shape
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(rest)))
    for first in range(0, rows, step):
        yield slice(first, min(rows, first + step))


def list_tensors(path: Path) -> list[StoredTensor]:
    tensors = []
    with open_weights(path) as file:
        for key in file.offset_keys():
            header = file.get_slice(key)
            dtype = header.get_dtype()
            if dtype not in _DTYPES:
                raise ModelError(path, f" stores {key} as {dtype}, which is not supported.")
            tensors.append(StoredTensor(path, key, _DTYPES[dtype], tuple(header.get_shape())))
    return tensors


def write_shards(folder: Path, shards: list[list[PlannedTensor]], advance: Callable[[], None]) -> None:
    """Under the names that transformers gives them. `advance` is called after each tensor."""
    if len(shards) == 1:
        _write_shard(folder / "model.safetensors", shards[0], advance)
        return
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / name, tensors, advance)
        weight_map |= {tensor.key: name for tensor in tensors}
    total_size = sum(tensor.nbytes for tensors in shards for tensor in tensors)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")


def _write_shard(path: Path, tensors: list[PlannedTensor], advance: Callable[[], None]) -> None:
    """safetensors' own writer needs all of a file's tensors at once, and many models are one file."""
    # The widest first, so that each starts at a multiple of its own width.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    with path.open("wb") as file:
        file.write(_header(tensors))
        for tensor in tensors:
            for part in tensor.parts():
                file.write(_bytes_of(part, tensor))
            advance()


def _header(tensors: list[PlannedTensor]) -> bytes:
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        fields[tensor.key] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(part: torch.Tensor, tensor: PlannedTensor) -> memoryview:
    converted = part.to(tensor.dtype)
    may_overflow = tensor.dtype == torch.float16 and part.dtype != torch.float16
    if may_overflow and (converted.isinf() & part.isfinite()).any():
        raise ModelError(f"{tensor.key} has values that are too large for float16. Give --dtype bfloat16 or float32.")
    return converted.contiguous().view(-1).view(torch.uint8).numpy().data
