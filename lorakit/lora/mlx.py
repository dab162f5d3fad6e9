"""Rewrites what mlx-lm saves as PEFT would have saved it."""

from collections.abc import Mapping
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.lora.files import Tensors

WEIGHTS_FILE = "adapters.safetensors"

_ROLES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EMBEDDING_ROLES = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}


def is_mlx(fields: Mapping[str, Any]) -> bool:
    return "lora_parameters" in fields and "peft_type" not in fields


def peft_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    kind, parameters = fields.get("fine_tune_type", "lora"), fields["lora_parameters"]
    if kind not in ("lora", "dora"):
        raise AdapterError(f"fine_tune_type is {kind!r}, which is a whole model and not an adapter.")
    rank, scale = (parameters.get(name) if isinstance(parameters, dict) else None for name in ("rank", "scale"))
    if not isinstance(rank, int) or not isinstance(scale, int | float):
        raise AdapterError("lora_parameters must give a rank and a scale.")
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": fields.get("model"),
        "r": rank,
        "lora_alpha": scale * rank,  # mlx-lm's scale is not divided by the rank
        "use_dora": kind == "dora",
    }


def peft_tensors(tensors: Tensors) -> Tensors:
    """Its matrices are the transposes of PEFT's. A key that means nothing here is left for the checks to name."""
    converted = {}
    for key, tensor in tensors.items():
        module, _, role = key.rpartition(".")
        roles = _EMBEDDING_ROLES if module.endswith("embed_tokens") else _ROLES
        new_key = f"base_model.model.{module}.{roles[role]}" if role in roles else key
        converted[new_key] = tensor.T.contiguous() if role in roles and tensor.ndim == 2 else tensor
    return converted
