"""Reads some rows of a tensor in a safetensors file.

safetensors itself either reads the whole tensor for that, or maps the whole file as private memory. The kernel refuses
such a mapping if the file is larger than the machine's memory, as a shard of experts may be.
"""

import json
import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from lorakit.base.errors import ModelError, describe_damage

# By safetensors' names.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LENGTH_BYTES = 8


def read_rows(path: Path, key: str, rows: slice) -> torch.Tensor:
    """A run along the first axis. safetensors must have opened the file before, which checks its header."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            data_start, header = _header(path, (status.st_ino, status.st_size, status.st_ctime_ns))
            entry = header[key]
            if entry["dtype"] not in DTYPES:
                raise ModelError(path, f" stores {key} as {entry['dtype']}, which is not supported.")
            dtype = DTYPES[entry["dtype"]]
            all_rows, *row_shape = entry["shape"]
            wanted = range(all_rows)[rows]
            row_bytes = math.prod(row_shape) * dtype.itemsize
            values = torch.empty(len(wanted), *row_shape, dtype=dtype, device="cpu")
            file.seek(data_start + entry["data_offsets"][0] + wanted.start * row_bytes)
            if file.readinto(values.view(-1).view(torch.uint8).numpy().data) != values.nbytes:
                raise OSError("it ends too soon")
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(describe_damage(path, error)) from None
    return values


@lru_cache(maxsize=4)
def _header(path: Path, version: object) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry. `version` changes whenever the file does."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        return _LENGTH_BYTES + length, json.loads(file.read(min(length, path.stat().st_size)))
