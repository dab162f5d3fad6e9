"""Reads a model's config.json, and refuses what cannot run before any weights are fetched."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from lorakit.base.errors import AdapterError, Detail, ModelError, first_line
from lorakit.base.files import read_json
from lorakit.base.hub import Repository
from lorakit.models import families, rope, towers
from lorakit.models.config_values import fault_of_any_model, fault_on_fast_path
from lorakit.models.families import FAMILIES
from lorakit.models.families.base import SLIDING_ATTENTION

# transformers lists these as causal, but a token's logits change with the text after it, or with its length.
_NOT_CAUSAL = ("cpmant", "prophetnet", "xlnet")
_LARGEST_FACTOR = 10**6


def find_config(repository: Repository) -> Path:
    path = repository.file("config.json")
    if path is None:
        raise ModelError(repository.label, " has no config.json, so it is not a transformers model.")
    return path


def read_config(repository: Repository) -> Any:
    path = find_config(repository)
    try:
        fault = fault_of_any_model(read_json(path))
    except AdapterError as error:
        raise ModelError(error) from None
    if fault:
        raise ModelError(path, f" cannot be used: {fault}.")
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a config that it dislikes
        said = first_line(error)
        if said.endswith(":") and error.__cause__:  # a failed validation gives its reason only there
            said = first_line(error.__cause__)
        raise ModelError(path, " cannot be used: ", Detail(said), ".") from error
    reason = _fault_in_values(config) or _reason_to_refuse(config)
    if reason:
        raise ModelError(repository.label, f" ({config.model_type}) cannot run: {reason}.")
    return config


def _fault_in_values(config: Any) -> str | None:
    text_config = config.get_text_config()
    if text_config.model_type not in FAMILIES:
        return None
    if fault := fault_on_fast_path(text_config):
        return fault
    if SLIDING_ATTENTION in families.layer_types(text_config) and not text_config.sliding_window:
        return f"it has {SLIDING_ATTENTION} layers, but no sliding_window"
    return fault_on_fast_path(config.vision_config) if towers.takes_images(config) else None


def _reason_to_refuse(config: Any) -> str | None:
    # With "vision", only the tokens of an image see each other.
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if config.is_encoder_decoder or is_bidirectional or getattr(config, "is_causal", True) is False:
        return "it is not a causal language model"
    if config.get_text_config() is not config:
        return _reason_to_refuse(config.get_text_config())
    if config.model_type not in FAMILIES and _is_encoder(config):
        return "it is not a causal language model"
    heads = vars(config).get("num_attention_heads") or 1
    if config.model_type in FAMILIES and heads % (vars(config).get("num_key_value_heads") or 1):
        return "num_attention_heads is not a multiple of num_key_value_heads"
    factor = rope.parameters_of(config).get("factor")
    if factor is not None and not (isinstance(factor, int | float) and 0 < factor <= _LARGEST_FACTOR):
        return f"the factor of its RoPE scaling must be a positive number up to {_LARGEST_FACTOR}, not {factor!r}"
    return None


def _is_encoder(config: Any) -> bool:
    """BERT and its kind are causal only if their config says so."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED_TYPES

    if config.model_type in MASKED_TYPES:
        return not getattr(config, "causal", getattr(config, "is_decoder", False))
    return config.model_type in _NOT_CAUSAL
