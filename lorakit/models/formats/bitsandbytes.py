"""bitsandbytes' NF4 and FP4. Its blocks run over the flattened matrix."""

import json
import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from lorakit.backends.narrow import CodebookWeights, join_nibbles, split_nibbles
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.formats import stored
from lorakit.models.formats.stored import Settings, UnsupportedFormatError, is_size, pieces

# The quantiles of a normal distribution, from the QLoRA paper.
NF4_VALUES = torch.tensor(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    dtype=torch.float32,
    device="cpu",
)
_FP4_SIZES = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3], dtype=torch.float32, device="cpu") / 12
_VALUES = {"nf4": NF4_VALUES, "fp4": torch.cat([_FP4_SIZES, -_FP4_SIZES])}

_STATE = "weight.quant_state.bitsandbytes__"
_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# For FSDP, the same bytes may be stored as floats.
_STORAGE = (torch.uint8, torch.int8, *_FLOATS.values())


@dataclass(frozen=True)
class _State:
    """What a module's quant_state says."""

    kind: str
    block: int
    dtype: torch.dtype  # of the weights before they were quantised
    nested_block: int | None  # with double quantisation, how many scales share a scale
    nested_offset: float


@dataclass(frozen=True)
class Bitsandbytes(WeightFormat):
    @classmethod
    def parse(cls, settings: Settings) -> Self:
        if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
            raise UnsupportedFormatError("bitsandbytes in 8 bits (LLM.int8)")
        return cls()

    def read(self, module: StoredModule) -> CodebookWeights | None:
        states = [f"{_STATE}{kind}" for kind in _VALUES]
        if module.is_whole() and not module.has_any("weight.absmax", *states):
            return None
        state = _read_state(module)
        values = _VALUES[state.kind]
        if not torch.allclose(stored.read_scales(module, "weight.quant_map", [16]), values, atol=4e-3):
            raise module.damaged("weight.quant_map", f"is not the table of {state.kind.upper()}")

        count = module.outputs * module.inputs
        packed = module.read("weight", _STORAGE, shape=None)
        needed = pieces(pieces(count, 2), packed.itemsize)
        if packed.numel() != needed:
            raise module.damaged("weight", f"has {packed.numel()} elements, where {needed} are needed")
        high_first = packed.flatten().view(torch.uint8)
        low_first = (high_first << 4).bitwise_or_(high_first >> 4)
        scales = _read_block_scales(module, state, pieces(count, state.block))
        return by_rows(module, low_first, scales, state.block, values)

    def dtype_in_peft(self, module: StoredModule) -> torch.dtype:
        return _read_state(module).dtype


def by_rows(
    module: StoredModule,
    codes: torch.Tensor,
    scales: torch.Tensor,
    block: int,
    values: torch.Tensor,
) -> CodebookWeights:
    """From the codes and the scales of the flattened matrix."""
    count = module.outputs * module.inputs
    if module.inputs % 2:
        codes = join_nibbles(split_nibbles(codes)[:count].view(module.outputs, -1))
    else:
        codes = codes[: count // 2].view(module.outputs, -1)
    group_size = math.gcd(block, module.inputs)
    if group_size != block:
        scales = scales[torch.arange(0, count, group_size) // block]
    return CodebookWeights(
        inputs=module.inputs,
        codes=codes,
        scales=scales.view(module.outputs, -1),
        group_size=group_size,
        values=values,
    )


def expand_scales(levels: torch.Tensor, outer: torch.Tensor, block: int, offset: float) -> torch.Tensor:
    """Undoes double quantisation, with the same two roundings as bitsandbytes."""
    return levels * outer[torch.arange(len(levels)) // block] + offset


def _read_block_scales(module: StoredModule, state: _State, blocks: int) -> torch.Tensor:
    if state.nested_block is None:
        scales = stored.read_scales(module, "weight.absmax", [blocks])
        if scales.min() < 0:
            raise module.damaged("weight.absmax", "holds a negative size")
        return scales
    codes = module.read("weight.absmax", (torch.uint8,), [blocks])
    table = stored.read_scales(module, "weight.nested_quant_map", [256])
    outer = stored.read_scales(module, "weight.nested_absmax", [pieces(blocks, state.nested_block)])
    scales = expand_scales(table[codes.int()], outer, state.nested_block, state.nested_offset)
    if not scales.isfinite().all():
        raise module.damaged("weight.nested_absmax", "gives scales that are not finite")
    return scales


def _read_state(module: StoredModule) -> _State:
    kind = "fp4" if module.has_any(f"{_STATE}fp4") else "nf4"
    leaf = f"{_STATE}{kind}"
    text = module.read(leaf, (torch.uint8,), shape=None).numpy().tobytes()
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise module.damaged(leaf, "is not a JSON object")

    def checked(name: str, is_right: bool) -> Any:
        if not is_right:
            raise module.damaged(leaf, f"has {fields.get(name)!r} for its {name}")
        return fields[name]

    shape = [module.outputs, module.inputs]
    if fields.get("shape") != shape:
        raise module.damaged(leaf, f"gives the shape {fields.get('shape')}, where config.json says {shape}")
    checked("quant_type", fields.get("quant_type") == kind)
    block = checked("blocksize", _is_block(fields.get("blocksize")))
    dtype = _FLOATS[checked("dtype", str(fields.get("dtype")) in _FLOATS)]
    if "nested_blocksize" not in fields and not module.has_any("weight.nested_absmax"):
        return _State(kind, block, dtype, None, 0.0)
    nested_block = checked("nested_blocksize", _is_block(fields.get("nested_blocksize")))
    offset = fields.get("nested_offset")
    offset = checked("nested_offset", isinstance(offset, float) and math.isfinite(offset))
    return _State(kind, block, dtype, nested_block, offset)


def _is_block(value: Any) -> bool:
    return is_size(value) and value <= 4096
