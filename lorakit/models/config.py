"""Reads a model's config.json, and refuses what cannot run before any weights are fetched."""

import math
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from lorakit.base.errors import Detail, ModelError, first_line
from lorakit.base.hub import Repository
from lorakit.models import rope
from lorakit.models.families import FAMILIES

# transformers lists these as causal, but a token's logits change with the text after it, or with its length.
_NOT_CAUSAL = ("cpmant", "prophetnet", "xlnet")


def find_config(repository: Repository) -> Path:
    path = repository.file("config.json")
    if path is None:
        raise ModelError(repository.label, " has no config.json, so it is not a transformers model.")
    return path


def read_config(repository: Repository) -> Any:
    path = find_config(repository)
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a config that it dislikes
        raise ModelError(path, " cannot be used: ", Detail(first_line(error)), ".") from error
    reason = _reason_to_refuse(config)
    if reason:
        raise ModelError(repository.label, f" ({config.model_type}) cannot run: {reason}.")
    return config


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
    if factor is not None and not (isinstance(factor, int | float) and 0 < factor < math.inf):
        return f"the factor of its RoPE scaling must be a positive number, not {factor!r}"
    return None


def _is_encoder(config: Any) -> bool:
    """BERT and its kind are causal only if their config says so."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED_TYPES

    if config.model_type in MASKED_TYPES:
        return not getattr(config, "causal", getattr(config, "is_decoder", False))
    return config.model_type in _NOT_CAUSAL
