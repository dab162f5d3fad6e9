"""compressed-tensors, which llm-compressor writes: integers in 4 or 8 bits, and FP8."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from lorakit.backends.narrow import AffineWeights, NarrowWeights
from lorakit.base.errors import ModelError
from lorakit.models.checkpoint import StoredModule, WeightFormat
from lorakit.models.formats import stored
from lorakit.models.formats.float8 import read_float8
from lorakit.models.formats.stored import WHOLE_ROW, Settings, UnsupportedFormatError, pieces

_METHOD = "compressed-tensors"
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ZEROS = "weight_zero_point"
_SIGN = 0x80
_NARROW_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class _Scheme:
    """How one of the config's groups of modules is quantised."""

    is_float: bool
    bits: int
    block: tuple[int, int]  # the outputs and the inputs that share a scale
    is_symmetric: bool
    has_act_order: bool

    @classmethod
    def parse(cls, weights: Settings) -> Self:
        kind = weights.get("type", "int")
        bits = weights.get("num_bits", 8)
        is_symmetric = bool(weights.get("symmetric", True))
        if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
            raise UnsupportedFormatError(f"{_METHOD} as {kind} in {bits!r} bits")
        if kind == "float" and not is_symmetric:
            raise UnsupportedFormatError(f"{_METHOD} as FP8 with zero points")
        has_act_order = weights.get("actorder") in ("group", "dynamic", True)
        return cls(kind == "float", int(bits), _block_of(weights), is_symmetric, has_act_order)

    def read(self, module: StoredModule) -> NarrowWeights:
        if self.is_float:
            return read_float8(module, "weight_scale", self.block)
        height = stored.within(self.block[0], module.outputs)
        group_size = stored.within(self.block[1], module.inputs)
        codes, bits = self._codes(module)
        zeros = self._zeros(module, bits, stored.grid_of(module, (height, group_size)))
        order = None
        if self.has_act_order or module.has_any("weight_g_idx"):
            order = stored.read_order(module, "weight_g_idx", group_size)
        return AffineWeights(
            inputs=module.inputs,
            bits=bits,
            codes=stored.reorder(codes, bits, order),
            scales=stored.read_block_scales(module, "weight_scale", (height, group_size)),
            group_size=group_size,
            zeros=stored.for_each_row(zeros, module, (height, group_size)),
            order=order,
        )

    def _codes(self, module: StoredModule) -> tuple[torch.Tensor, int]:
        """Unsigned, with how many bits each takes."""
        shape = [module.outputs, module.inputs]
        if not module.has_any("weight_packed", "weight_shape"):
            return module.read("weight", (torch.int8,), shape).view(torch.uint8) ^ _SIGN, 8
        stated = module.read("weight_shape", (torch.int32, torch.int64), [2]).tolist()
        if stated != shape:
            raise module.damaged("weight_shape", f"is {stated}, where config.json says {shape}")
        packed_shape = [module.outputs, pieces(module.inputs * self.bits, 32)]
        words = module.read("weight_packed", (torch.int32,), packed_shape)
        return stored.bytes_of_words(words, self.bits, module.inputs), self.bits

    def _zeros(self, module: StoredModule, bits: int, grid: tuple[int, int]) -> torch.Tensor:
        middle = 2 ** (bits - 1)
        if self.is_symmetric and not module.has_any(_ZEROS):
            return torch.full(grid, middle, dtype=torch.uint8)
        rows, groups = grid
        if module.dtype_of(_ZEROS) == "I32":
            # These are packed along the outputs.
            words = module.read(_ZEROS, (torch.int32,), [pieces(rows * bits, 32), groups])
            return stored.unpack_words(words.T.contiguous(), bits, rows).T.contiguous()
        zeros: torch.Tensor = module.read(_ZEROS, (torch.int8,), grid).int() + middle
        if zeros.min() < 0 or zeros.max() >= 2**bits:
            raise module.damaged(_ZEROS, f"does not fit in {bits} bits")
        return zeros.to(torch.uint8)


@dataclass(frozen=True)
class CompressedTensors(WeightFormat):
    schemes: tuple[_Scheme, ...]

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        sparsity = _mapping(settings.get("sparsity_config")).get("format", "dense")
        if sparsity != "dense":
            raise UnsupportedFormatError(f"{_METHOD} in the {sparsity} layout")
        if _mapping(settings.get("transform_config")).get("config_groups"):
            raise UnsupportedFormatError(f"{_METHOD} and rotations (transform_config)")
        schemes = []
        for group in map(_mapping, _mapping(settings.get("config_groups")).values()):
            if not group.get("weights"):
                continue  # it rounds only activations
            layout = group.get("format") or settings.get("format")
            if layout not in (*_LAYOUTS, "mixed-precision"):
                raise UnsupportedFormatError(f"{_METHOD} in the {layout} layout")
            schemes.append(_Scheme.parse(_mapping(group["weights"])))
        return cls(tuple(schemes))

    @property
    def stores_codes(self) -> bool:
        """Some round only the KV cache."""
        return bool(self.schemes)

    def read(self, module: StoredModule) -> NarrowWeights | None:
        if module.is_whole() and not module.has_any("weight_packed", "weight_scale"):
            return None
        # A group's targets are patterns for names that transformers has since changed. But only
        # the right scheme fits the types and the shapes of a module's tensors.
        errors = []
        for scheme in self.schemes:
            try:
                return _rounded_like_its_scales(scheme.read(module), module)
            except ModelError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        raise module.damaged("weight_scale", "belongs to none of the config's config_groups")


def _rounded_like_its_scales(weights: NarrowWeights, module: StoredModule) -> NarrowWeights:
    """The library multiplies in the type of the scales, even for a model in float32."""
    if module.dtype != torch.float32:
        return weights
    return replace(weights, rounded_to=_NARROW_FLOATS.get(module.dtype_of("weight_scale")))


def _block_of(weights: Settings) -> tuple[int, int]:
    strategy = weights.get("strategy")
    if strategy is None:
        strategy = "group" if weights.get("group_size") else "tensor"
    if strategy == "tensor":
        return WHOLE_ROW, WHOLE_ROW
    if strategy == "channel":
        return 1, WHOLE_ROW
    if strategy == "group":
        return 1, stored.read_group_size(weights, _METHOD)
    if strategy == "block":
        return stored.read_block_shape(weights.get("block_structure"), _METHOD)
    raise UnsupportedFormatError(f"{_METHOD} and the strategy {strategy}")


def _mapping(value: object) -> Settings:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UnsupportedFormatError(f"{_METHOD} and a config that has {value!r} for an object")
    return value
