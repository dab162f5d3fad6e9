"""Quantised checkpoints. Each format has an importer, which gives the layouts of `backends/narrow.py`."""

from collections.abc import Callable
from typing import Any

from huggingface_hub import metadata_load

from lorakit.base.errors import LorakitError, ModelError, OptionError
from lorakit.base.hub import Repository, label_of, read_fields
from lorakit.lora import quantization
from lorakit.models.checkpoint import WeightFormat
from lorakit.models.formats.awq import Awq
from lorakit.models.formats.bitsandbytes import Bitsandbytes
from lorakit.models.formats.compressed_tensors import CompressedTensors
from lorakit.models.formats.float8 import Float8
from lorakit.models.formats.gptq import Gptq
from lorakit.models.formats.mxfp4 import Mxfp4
from lorakit.models.formats.nf4 import Nf4Quantizer
from lorakit.models.formats.stored import Settings, UnsupportedFormatError

# By quant_method.
FORMATS: dict[str, Callable[[Settings], WeightFormat]] = {
    "bitsandbytes": Bitsandbytes.parse,
    "gptq": Gptq.parse,
    "awq": Awq.parse,
    "compressed-tensors": CompressedTensors.parse,
    "fp8": Float8.parse,
    quantization.MXFP4: Mxfp4.parse,
}


def stored_format(repository: Repository, config: Any) -> WeightFormat | None:
    """That of a quantised checkpoint, or None for a full one."""
    settings = quantization.settings_of(config.to_dict())
    if settings is None:
        return None
    method = quantization.method_of(settings)
    try:
        if method not in FORMATS:
            raise UnsupportedFormatError(method)
        return FORMATS[method](settings)
    except UnsupportedFormatError as error:
        raise ModelError(
            repository.label,
            f" cannot run: it is quantised with {error}, which is not supported. Use ",
            *name_full_model(repository),
            ", with quantize='nf4' or 'int8' if need be.",
        ) from None


def choose_format(repository: Repository, config: Any, quantize: str | None) -> WeightFormat | None:
    """How the model's matrices are read, under the option `quantize`."""
    stored = stored_format(repository, config)
    if stored is None:
        if quantize not in quantization.NF4_KINDS:
            return None
        if quantize == quantization.NF4_AS_UNSLOTH:
            return Nf4Quantizer(whole_parts=quantization.UNSLOTH_PARTS)
        return Nf4Quantizer(with_experts=quantize == quantization.NF4_WITH_EXPERTS)
    name = str(quantization.name_in(config.to_dict()))
    if quantize and not name.startswith(quantize):
        raise OptionError(
            f"quantize={quantize!r} cannot be used: ",
            repository.label,
            f" is quantised already ({name}). Leave it out, or use ",
            *name_full_model(repository),
            ".",
            field="quantize",
        )
    return stored


def name_full_model(repository: Repository) -> tuple[object, ...]:
    """Parts of a message."""
    name = full_model_of(repository)
    return ("the full model",) if name is None else ("the full model (", label_of(name), ")")


def full_model_of(repository: Repository) -> str | None:
    """The model that a quantised one was made from, if its card or its config says."""
    for read in (_base_in_card, _source_in_config):
        try:
            name = read(repository)
        except (LorakitError, OSError, ValueError):
            continue
        is_name = isinstance(name, str) and name.isprintable() and name not in ("", repository.name)
        if is_name and not quantization.name_from_suffix(name):
            return str(name)
    return None


def _base_in_card(repository: Repository) -> Any:
    path = repository.file("README.md")
    try:
        card = metadata_load(path) if path else None
    except Exception:  # its YAML parser has errors of its own
        return None
    if not card or card.get("base_model_relation", "quantized") != "quantized":
        return None
    names = card.get("base_model")
    return names[0] if isinstance(names, list) and len(names) == 1 else names


def _source_in_config(repository: Repository) -> Any:
    """From the file, since transformers puts the folder that it read in that field."""
    return read_fields(repository, "config.json").get("_name_or_path")
