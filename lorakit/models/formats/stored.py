"""What the importers share: checked reading of a module's tensors, and of a config's settings."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from lorakit.backends.narrow import join_nibbles, split_nibbles
from lorakit.base.errors import ModelError
from lorakit.models.checkpoint import StoredModule

# A config.json's quantization_config.
Settings: TypeAlias = Mapping[str, Any]

WHOLE_ROW = -1  # as a group size
_DEFAULT_GROUP_SIZE = 128  # of transformers' configs. The shape of the scales confirms it.
SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)


class UnsupportedFormatError(ModelError):
    """Its message names the format, so that it can follow "it is quantised with"."""


def is_size(value: object) -> bool:
    return type(value) is int and value > 0


def read_group_size(settings: Settings, method: str) -> int:
    size = settings.get("group_size", _DEFAULT_GROUP_SIZE)
    if size != WHOLE_ROW and not is_size(size):
        raise UnsupportedFormatError(f"{method} and a group_size of {size!r}")
    return int(size)


def read_block_shape(shape: object, method: str) -> tuple[int, int]:
    """Outputs, and then inputs."""
    if not isinstance(shape, list | tuple) or len(shape) != 2 or not all(map(is_size, shape)):
        raise UnsupportedFormatError(f"{method} in blocks of {shape!r}")
    return shape[0], shape[1]


def within(size: int, whole: int) -> int:
    """The length of a group or a block, which is at most that of the matrix."""
    return whole if size == WHOLE_ROW else min(size, whole)


def pieces(count: int, size: int) -> int:
    """How many runs of this size it takes, where the last may be shorter."""
    return -(-count // size)


def read_scales(module: StoredModule, leaf: str, shape: Sequence[int]) -> torch.Tensor:
    """In float32."""
    scales = module.read(leaf, SCALE_TYPES, shape).float()
    if not scales.isfinite().all():
        raise module.damaged(leaf, "holds NaN or infinity")
    return scales


def read_block_scales(module: StoredModule, leaf: str, block: tuple[int, int]) -> torch.Tensor:
    """[outputs, groups], from one scale for each block of outputs and inputs."""
    return for_each_row(read_scales(module, leaf, grid_of(module, block)), module, block)


def grid_of(module: StoredModule, block: tuple[int, int]) -> tuple[int, int]:
    return pieces(module.outputs, block[0]), pieces(module.inputs, block[1])


def for_each_row(grid: torch.Tensor, module: StoredModule, block: tuple[int, int]) -> torch.Tensor:
    return grid[torch.arange(module.outputs) // block[0]]


def bytes_of_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """From int32 [rows, words], whose lowest bits come first, to rows of `count` packed codes."""
    as_bytes = words.flatten().view(torch.uint8).view(len(words), -1)
    return as_bytes[:, : pieces(count * bits, 8)].contiguous()


def unpack_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The same, with a byte for each code."""
    packed = bytes_of_words(words, bits, count)
    return packed if bits == 8 else split_nibbles(packed)[:, :count]


def read_order(module: StoredModule, leaf: str, group_size: int) -> torch.Tensor | None:
    """From each input's group to the order that sorts them by it, or None if they are sorted."""
    groups = module.read(leaf, (torch.int32, torch.int64), [module.inputs]).long()
    regular = torch.arange(module.inputs) // group_size
    if torch.equal(groups, regular):
        return None
    ascending, order = groups.sort(stable=True)
    if not torch.equal(ascending, regular):
        raise module.damaged(leaf, f"does not put the inputs in groups of {group_size}")
    return order


def reorder(codes: torch.Tensor, bits: int, order: torch.Tensor | None) -> torch.Tensor:
    if order is None:
        return codes
    if bits == 8:
        return codes.index_select(1, order)
    return join_nibbles(split_nibbles(codes).index_select(1, order))
