"""How llama.cpp names and lays out the weights of each family. `make test-llama-cpp` checks every row."""

from dataclasses import dataclass
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH, MODEL_TENSOR

from lorakit.base.errors import AdapterError

# By the model_type of the language model.
ARCHITECTURES = {
    "cohere": MODEL_ARCH.COMMAND_R,
    "cohere2": MODEL_ARCH.COHERE2,
    "gemma": MODEL_ARCH.GEMMA,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "gpt2": MODEL_ARCH.GPT2,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "olmo": MODEL_ARCH.OLMO,
    "olmo2": MODEL_ARCH.OLMO2,
    "olmo3": MODEL_ARCH.OLMO2,
    "olmoe": MODEL_ARCH.OLMOE,
    "phi": MODEL_ARCH.PHI2,
    "phi3": MODEL_ARCH.PHI3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen2_5_vl_text": MODEL_ARCH.QWEN2VL,
    "qwen2_moe": MODEL_ARCH.QWEN2MOE,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "smollm3": MODEL_ARCH.SMOLLM3,
    "stablelm": MODEL_ARCH.STABLELM,
    "starcoder2": MODEL_ARCH.STARCODER2,
}
# transformers' RoPE pairs the two halves of a head. For these, llama.cpp pairs neighbours, and reorders q and k.
_PAIRS_NEIGHBOURS = (
    MODEL_ARCH.GRANITE,
    MODEL_ARCH.GRANITE_MOE,
    MODEL_ARCH.LLAMA,
    MODEL_ARCH.OLMO,
    MODEL_ARCH.SMOLLM3,
)
# llama.cpp also loads LoRA for others, such as a table of positions, and then ignores it.
_TAKES_LORA = (
    MODEL_TENSOR.TOKEN_EMBD,
    MODEL_TENSOR.OUTPUT,
    MODEL_TENSOR.ATTN_Q,
    MODEL_TENSOR.ATTN_K,
    MODEL_TENSOR.ATTN_V,
    MODEL_TENSOR.ATTN_QKV,
    MODEL_TENSOR.ATTN_OUT,
    MODEL_TENSOR.FFN_GATE,
    MODEL_TENSOR.FFN_UP,
    MODEL_TENSOR.FFN_DOWN,
    MODEL_TENSOR.FFN_GATE_INP_SHEXP,
    MODEL_TENSOR.FFN_GATE_SHEXP,
    MODEL_TENSOR.FFN_UP_SHEXP,
    MODEL_TENSOR.FFN_DOWN_SHEXP,
)


@dataclass(frozen=True)
class GgufTensor:
    name: str
    kind: MODEL_TENSOR

    @property
    def takes_lora(self) -> bool:
        return self.kind in _TAKES_LORA


class GgufFamily:
    def __init__(self, text_config: Any) -> None:
        if text_config.model_type not in ARCHITECTURES:
            raise AdapterError(
                f"GGUF cannot be written for the model type {text_config.model_type!r}, only for "
                f"{', '.join(ARCHITECTURES)}. If llama.cpp runs that type, merge the adapter with "
                "`lorakit adapters merge`, and convert the whole model with llama.cpp's convert_hf_to_gguf.py."
            )
        self._config = text_config
        self._architecture = ARCHITECTURES[text_config.model_type]
        self._names = gguf.get_tensor_name_map(self._architecture, text_config.num_hidden_layers)
        self.name: str = gguf.MODEL_ARCH_NAMES[self._architecture]

    def weight_of(self, module: str) -> GgufTensor | None:
        # Some are listed without the prefix of the model around them.
        _, _, inner_name = module.partition(".")
        found = self._names.get_type_and_name(module) or self._names.get_type_and_name(inner_name)
        if found is None:
            return None
        kind, name = found
        return GgufTensor(f"{name}.weight", kind)

    def reorder_outputs(self, tensor: GgufTensor, rows: torch.Tensor) -> torch.Tensor:
        """`rows` has one for each output of the module, as a weight has and as LoRA's B has."""
        if self._architecture not in _PAIRS_NEIGHBOURS:
            return rows
        heads = {
            MODEL_TENSOR.ATTN_Q: self._config.num_attention_heads,
            MODEL_TENSOR.ATTN_K: self._config.num_key_value_heads,
        }
        if tensor.kind not in heads:
            return rows
        halves: torch.Tensor = rows.unflatten(0, (heads[tensor.kind], 2, -1))
        return halves.transpose(1, 2).flatten(0, 2)
