"""Rewrites what mlx-lm saves as PEFT would have saved it."""

from collections.abc import Mapping
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.lora.files import Tensors
from lorakit.lora.keys import PEFT_PREFIX

WEIGHTS_FILE = "adapters.safetensors"

_EMBEDDING = "embed_tokens"
_LINEAR_ENDINGS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EMBEDDING_ENDINGS = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}
# As a head, the table W + a @ b maps a hidden state through b first, and then through a.
_TIED_HEAD_ENDINGS = {"lora_b": "lora_A.weight", "lora_a": "lora_B.weight"}


def is_mlx(fields: Mapping[str, Any]) -> bool:
    return "lora_parameters" in fields and "peft_type" not in fields


def peft_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    kind = fields.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise AdapterError(f"fine_tune_type is {kind!r}, which is a whole model and not an adapter.")
    parameters = fields["lora_parameters"]
    if not isinstance(parameters, dict):
        parameters = {}
    rank = parameters.get("rank")
    scale = parameters.get("scale")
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


def peft_tensors(tensors: Tensors, tied_head: str | None) -> Tensors:
    """Its matrices are the transposes of PEFT's. A key that means nothing here is left for the checks to name.

    A tied model in mlx-lm has no head but its embedding, so LoRA on the embedding acts on `tied_head` too.
    """
    converted = {}
    for key, tensor in tensors.items():
        module, _, role = key.rpartition(".")
        if tensor.ndim == 3:
            raise AdapterError(
                f"{key} is mlx-lm's LoRA on experts, which is not supported. "
                "Fuse it into its base with mlx_lm.fuse, and serve that."
            )
        is_embedding = module.endswith(_EMBEDDING)
        if is_embedding and role == "m":
            raise AdapterError(
                f"{key} is mlx-lm's DoRA on the embedding, which scales each token's row where PEFT's scales "
                "each column. It is not supported. Fuse it into its base with mlx_lm.fuse, and serve that."
            )
        endings = _EMBEDDING_ENDINGS if is_embedding else _LINEAR_ENDINGS
        if role not in endings:
            converted[key] = tensor
            continue
        transposed = tensor.T.contiguous() if tensor.ndim == 2 else tensor
        converted[f"{PEFT_PREFIX}{module}.{endings[role]}"] = transposed
        if is_embedding and tied_head:
            converted[f"{PEFT_PREFIX}{tied_head}.{_TIED_HEAD_ENDINGS[role]}"] = tensor
    return converted
