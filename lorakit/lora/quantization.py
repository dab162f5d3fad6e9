"""Names how a base model is quantised, so that two can be compared. Only QLoRA's usual kind is `NF4`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorakit.base.errors import LorakitError
from lorakit.base.files import read_json
from lorakit.base.hub import ModelIdentity

NF4 = "nf4"
NF4_WITH_EXPERTS = "nf4-experts"
NF4_AS_UNSLOTH = "nf4-unsloth"
NF4_KINDS = (NF4, NF4_WITH_EXPERTS, NF4_AS_UNSLOTH)  # what the option `quantize` can make
MXFP4 = "mxfp4"
SUFFIX = re.compile(r"(-unsloth)?-(bnb-)?(\d+bit|int[48]|awq|gptq|fp8|nf4|w[48]a(8|16))\b.*$")
# Of a model that is not on this machine, whose name does not tell the kind.
UNKNOWN = "unknown"
FULL = "full"  # of a live model that is known not to be quantised
_HEADS = ("lm_head", "embed_out", "score", "classifier", "qa_outputs")
_EMBEDDINGS = ("embed_tokens", "embedding")
# Unsloth gives every model this one list of parts to leave whole, beside its head.
UNSLOTH_PARTS = (
    *("vision_tower", "visual", "vision_embedder", "embed_vision", "audio_tower", "embed_audio"),
    *("multi_modal_projector", "mm_projector", "modality_projection", "merger"),
    *("router", "mlp.gate", "moe.gate", "block_sparse_moe.gate"),
    "mamba",
)
# Few models have those. These are their names, by a word in the fields of a config that has such a part.
_OPTIONAL_PARTS = {
    "vision": re.compile(r"vision|visual|projector|merger|modality"),
    "audio": re.compile(r"audio"),
    "expert": re.compile(r"router|\bgate$"),
    "mamba": re.compile(r"mamba"),
}


def settings_of(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The quantization_config among the fields of a config.json, wherever it is."""
    for fields in (config, config.get("text_config")):
        if not isinstance(fields, Mapping):
            continue
        settings = fields.get("quantization_config") or fields.get("compression_config")
        if isinstance(settings, Mapping) and "quant_method" in settings:
            return settings
        if isinstance(fields.get("quantization"), Mapping):
            return {"quant_method": "mlx"}
        if settings:
            return settings if isinstance(settings, Mapping) else {}
    return None


def method_of(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method")
    if method is None and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        return "bitsandbytes"
    # A live model's is an enum.
    return str(getattr(method, "value", method) or "a method that its config does not name").lower()


def name_in(config: Mapping[str, Any]) -> str | None:
    """From the fields of a config.json. None for a full model."""
    settings = settings_of(config)
    if settings is None:
        return None
    method = method_of(settings)
    if method != "bitsandbytes":
        return method
    if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
        return "bitsandbytes int8"
    kind = str(settings.get("bnb_4bit_quant_type", "fp4"))
    if not settings.get("bnb_4bit_use_double_quant"):
        return f"{kind} without double quantisation"
    skipped = settings.get("llm_int8_skip_modules")
    if not isinstance(skipped, list):
        return kind
    left_whole = {str(name) for name in skipped if _leaves_a_layer_whole(str(name), config)}
    if left_whole:
        as_unsloth = {name for name in UNSLOTH_PARTS if _leaves_a_layer_whole(name, config)}
        return NF4_AS_UNSLOTH if kind == NF4 and left_whole == as_unsloth else f"{kind} with modules left whole"
    # A list takes the place of transformers' own, which has the head.
    if not any(name in _HEADS for name in skipped):
        return f"{kind} with a quantised head"
    return kind


def _leaves_a_layer_whole(name: str, config: Mapping[str, Any]) -> bool:
    """Whether this name in a list of skipped modules is of one that would otherwise be quantised."""
    if name in _HEADS or name in _EMBEDDINGS:
        return False
    for word, names in _OPTIONAL_PARTS.items():
        if names.search(name):
            return _has_part(config, word)
    return True


def _has_part(config: Mapping[str, Any], word: str) -> bool:
    return any(word in field and not field.startswith("_") for field in config)


def is_in_parts(module: str, parts: tuple[str, ...]) -> bool:
    return any(f".{part}." in f".{module}." for part in parts)


def is_rounded_otherwise_by_unsloth(model: ModelIdentity) -> bool:
    """Whether `NF4` and `NF4_AS_UNSLOTH` differ on it. Routers are left out, as nearly all are whole in both."""
    config = _config_of(model) or {}
    return _has_part(config, "vision") or _has_part(config, "mamba")


def name_of_live(model: Any) -> str:
    config = getattr(model, "config", None)
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return FULL
    fields = settings if isinstance(settings, Mapping) else settings.to_dict()
    return name_in({**vars(config), "quantization_config": fields}) or FULL


def name_from_suffix(model_name: str) -> str | None:
    found = SUFFIX.search(Path(model_name).name.lower())
    if found is None:
        return None
    if found[0] == "-bnb-4bit":
        return NF4
    return next((method for method in ("awq", "gptq") if method in found[0]), UNKNOWN)


def name_of_files(model: ModelIdentity) -> str | None:
    """By its config if that is on this machine, and otherwise by its name."""
    config = _config_of(model)
    return name_from_suffix(model.hub_id or model.name) if config is None else name_in(config)


def _config_of(model: ModelIdentity) -> Mapping[str, Any] | None:
    try:
        return read_json(model.folder / "config.json") if model.folder else None
    except LorakitError:
        return None
