"""About how much memory a model's weights will take."""

from collections.abc import Mapping
from typing import Any

from lorakit.backends.protocol import Backend, Quantizing
from lorakit.lora import quantization
from lorakit.lora.base import plain_name

_SCALE_BITS = 0.4  # a quantised weight's share of its group's scale
_MXFP4_BITS = 5.0  # its groups are small
_EIGHT_BIT_FORMATS = ("int8", "fp8", "bitsandbytes int8")


def estimate_weight_bytes(skeleton: Any, backend: Backend, quantized_as: str | None, unused: frozenset[str]) -> int:
    """`skeleton` is transformers' model without values. The `unused` modules are not loaded."""
    whole_bits = 8 * backend.dtype.itemsize
    rounded_bits: float = (isinstance(backend, Quantizing) and backend.default_bits) or whole_bits
    layer_bits = rounded_bits
    table_bits: float = whole_bits
    if quantized_as:
        layer_bits = _bits_for_each(quantized_as, quantization.settings_of(skeleton.config.to_dict()) or {})
    if quantized_as == "int8":
        rounded_bits = table_bits = layer_bits

    bits = 0.0
    head = getattr(skeleton.get_output_embeddings(), "weight", None)
    for name, parameter in skeleton.named_parameters():
        if plain_name(name).rpartition(".")[0] in unused:
            continue
        if parameter is head:
            each = rounded_bits
        elif parameter.ndim < 2 or name.endswith("bias"):
            each = whole_bits
        elif "embed" in name:
            each = table_bits
        elif quantized_as and not _is_quantized(quantized_as, name, is_expert=parameter.ndim == 3):
            each = rounded_bits
        else:
            each = layer_bits
        bits += parameter.numel() * each
    return int(bits / 8)


def _is_quantized(quantized_as: str, name: str, is_expert: bool) -> bool:
    if quantized_as == quantization.NF4_AS_UNSLOTH:
        return not (is_expert or quantization.is_in_parts(name, quantization.UNSLOTH_PARTS))
    if quantized_as == quantization.MXFP4:
        return is_expert
    leaves_experts_whole = quantized_as.partition(" ")[0] in (quantization.NF4, "fp4", "bitsandbytes")
    return not (is_expert and leaves_experts_whole)


def _bits_for_each(quantized_as: str, settings: Mapping[str, Any]) -> float:
    if quantized_as == quantization.MXFP4:
        return _MXFP4_BITS
    if quantized_as in _EIGHT_BIT_FORMATS:
        return 8 + _SCALE_BITS
    groups = (settings.get("config_groups") or {}).values()  # as compressed-tensors has it
    stated = [settings.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
    return max((bits for bits in stated if isinstance(bits, int)), default=4) + _SCALE_BITS
