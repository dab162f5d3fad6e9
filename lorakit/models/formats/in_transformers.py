"""Loads a quantised checkpoint into transformers' own layers, without the format's library."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from lorakit.backends.narrow import NarrowWeights
from lorakit.backends.torch.matrices import NarrowMatrix
from lorakit.base.errors import ModelError
from lorakit.base.hub import Repository
from lorakit.models.checkpoint import Checkpoint, StoredModule, WeightFormat
from lorakit.models.formats.nf4 import Nf4Quantizer
from lorakit.models.formats.quantized_stacks import QuantizedParameters, widen_stacks

# Left over, these show a quantised part that is no linear layer. AWQ also scales some activations.
_QUANTISED_LEAVES = (".qweight", ".scales", ".absmax", ".weight_packed", "_scale_inv", ".weight_scale")


@dataclass(frozen=True)
class QuantizedLinear:
    """Set as `quantized` on a linear module. Its own weight is then only a shape."""

    weights: NarrowWeights
    dtype_in_peft: torch.dtype

    def rows_in_peft(self, first: int, count: int) -> torch.Tensor:
        return self.weights.rows(first, count).to(self.dtype_in_peft).to("cpu", torch.float32)


def load_quantized(
    auto_class: Any,
    repository: Repository,
    config: Any,
    weight_format: WeightFormat,
    device: torch.device,
    dtype: torch.dtype,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its keys. `options` are for `from_pretrained`."""
    config = _without_quantization(config)
    with torch.device("meta"):
        skeleton = auto_class.from_config(config, trust_remote_code=False)
    if isinstance(weight_format, Nf4Quantizer):
        weight_format = replace(weight_format, skipped=frozenset(get_keys_to_not_convert(skeleton)))
    checkpoint = Checkpoint(repository, partial(_parameter_name, _Names(skeleton)), weight_format)

    quantized = {}
    tensors = {}
    for module in _linear_modules(skeleton, checkpoint, dtype):
        name = module.name
        weights = weight_format.read(module)
        if weights is not None:
            quantized[name] = QuantizedLinear(weights.to(device), weight_format.dtype_in_peft(module))
            # It takes no memory, and code that used it in place of `forward` could not go unnoticed.
            hollow = torch.tensor(torch.nan, dtype=dtype, device=device)
            tensors[f"{name}.weight"] = hollow.expand(skeleton.get_submodule(name).weight.shape)
    hollow_weights = dict(tensors)
    parameters = QuantizedParameters(checkpoint, weight_format, device, dtype)
    with checkpoint.kept_open():
        parameters.read(skeleton)
        tensors |= parameters.tensors | _whole_tensors(checkpoint, {*quantized, *parameters.stored_names})

    model, report = type(skeleton).from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, **options
    )
    for name, linear in quantized.items():
        layer = model.get_submodule(name)
        layer.weight = nn.Parameter(hollow_weights[f"{name}.weight"], requires_grad=False)
        layer.quantized = linear
        layer.forward = partial(_multiply, layer)
    parameters.install(model)
    return model, report


def widen_for_peft(model: Any) -> None:
    """Gives each quantised module the weight that PEFT would get from the format's library."""
    for layer in model.modules():
        if hasattr(layer, "quantized_stacks"):
            widen_stacks(layer)
        if not hasattr(layer, "quantized"):
            continue
        linear = layer.quantized
        weight = linear.rows_in_peft(0, linear.weights.outputs)
        layer.weight = nn.Parameter(weight.T if isinstance(layer, Conv1D) else weight, requires_grad=False)
        if linear.dtype_in_peft == torch.float32:
            del layer.forward, layer.quantized  # that weight is exact, so the module's own code serves


def weight_bytes_of(model: Any) -> int:
    layers = [layer for layer in model.modules() if hasattr(layer, "quantized")]
    saved = sum(layer.weight.nbytes - layer.quantized.weights.nbytes for layer in layers)
    for module in model.modules():
        saved += sum(stack.hollow.nbytes - stack.nbytes for stack in getattr(module, "quantized_stacks", {}).values())
    return int(sum(parameter.nbytes for parameter in model.parameters()) - saved)


def _multiply(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return NarrowMatrix((layer.quantized.weights,), layer.bias, inputs.dtype).multiply(inputs)


def _without_quantization(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
        vars(each).pop("compression_config", None)
    return config


class _Names:
    def __init__(self, skeleton: Any) -> None:
        transforms = get_model_conversion_mapping(skeleton)
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.prefix = skeleton.base_model_prefix
        self.modules = {name for name, _ in skeleton.named_modules()}


def _parameter_name(names: _Names, key: str) -> str:
    """transformers' name for a key, which may be of an older layout, or lack or have a prefix."""
    stem = key.removesuffix("_scale_inv")  # FP8's scales follow their tensor, which may itself be renamed
    name: str = rename_source_key(stem, names.renamings, [])[0] + key.removeprefix(stem)
    for candidate in (name, f"{names.prefix}.{name}", name.removeprefix(f"{names.prefix}.")):
        if _module_of(candidate) in names.modules:
            return candidate
    return name


def _module_of(key: str) -> str:
    """bitsandbytes has keys below the weight's own, such as "weight.absmax"."""
    if ".weight." in key:
        return key.partition(".weight.")[0]
    return key.rpartition(".")[0]


def _linear_modules(skeleton: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> list[StoredModule]:
    modules = []
    for name, layer in skeleton.named_modules():
        if type(layer) in (nn.Linear, Conv1D) and checkpoint.has_matrix(name):
            is_transposed = isinstance(layer, Conv1D)
            outputs, inputs = layer.weight.T.shape if is_transposed else layer.weight.shape
            modules.append(StoredModule(checkpoint, name, outputs, inputs, dtype, is_transposed))
    return modules


def _whole_tensors(checkpoint: Checkpoint, quantized: set[str]) -> dict[str, torch.Tensor]:
    tensors = {}
    for key in checkpoint:
        if key in quantized or (_module_of(key) in quantized and not key.endswith(".bias")):
            continue
        if key.endswith(_QUANTISED_LEAVES):
            raise ModelError(
                f"its {key} is quantised, but is not part of a plain linear layer or expert. "
                "Scaled activations, and experts in a layout of their own, are not supported"
            )
        tensors[key] = checkpoint.read_any(key)
    return tensors
