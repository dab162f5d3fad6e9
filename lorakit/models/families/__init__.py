"""The families of language model that run on lorakit's own decoder, a file for each."""

from typing import Any

from lorakit.models.families.base import Family, stated_layer_types
from lorakit.models.families.gemma2 import Gemma2
from lorakit.models.families.gemma3 import Gemma3
from lorakit.models.families.gemma4 import Gemma4
from lorakit.models.families.gpt_oss import GptOss
from lorakit.models.families.granite import Granite
from lorakit.models.families.granite_moe import GraniteMoe
from lorakit.models.families.llama import Llama
from lorakit.models.families.ministral3 import Ministral3
from lorakit.models.families.mistral import Mistral
from lorakit.models.families.mixtral import Mixtral
from lorakit.models.families.mllama import Mllama
from lorakit.models.families.phi3 import Phi3
from lorakit.models.families.qwen2 import Qwen2
from lorakit.models.families.qwen2_5_vl import Qwen25VL
from lorakit.models.families.qwen3 import Qwen3
from lorakit.models.families.qwen3_moe import Qwen3Moe
from lorakit.models.families.qwen3_vl import Qwen3VL
from lorakit.models.families.qwen3_vl_moe import Qwen3VLMoe
from lorakit.models.families.recurrent.granite_hybrid import GraniteHybrid
from lorakit.models.families.recurrent.lfm2 import Lfm2
from lorakit.models.families.recurrent.lfm2_moe import Lfm2Moe
from lorakit.models.families.recurrent.lfm3 import Lfm3
from lorakit.models.families.recurrent.qwen3_5 import Qwen35
from lorakit.models.families.recurrent.qwen3_5_moe import Qwen35Moe
from lorakit.models.families.smollm3 import SmolLM3

# By the model_type in config.json, or in its text_config.
FAMILIES: dict[str, type[Family]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "mllama_text_model": Mllama,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_5_vl_text": Qwen25VL,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl_moe_text": Qwen3VLMoe,
    "qwen3_vl_text": Qwen3VL,
    "smollm3": SmolLM3,
}


def family_of(config: Any) -> Family:
    return FAMILIES[config.model_type](config)


def obstacle_to_decoder(config: Any) -> str | None:
    """Why lorakit's decoder cannot run this model, if it cannot."""
    if config.model_type not in FAMILIES:
        return f"lorakit's decoder does not know the model type {config.model_type!r}"
    # First, since transformers raises when such a field is read for the whole model.
    if varying := (config.per_layer_attributes or set()) - FAMILIES[config.model_type].per_layer_fields:
        return f"its {min(varying)} varies from layer to layer"
    return family_of(config).obstacle()


def unused_modules(config: Any) -> frozenset[str]:
    return family_of(config).unused_modules() if config.model_type in FAMILIES else frozenset()


def layer_types(config: Any) -> list[str]:
    """Of any model, whether or not it has a family."""
    if config.model_type in FAMILIES:
        return family_of(config).layer_types()
    return stated_layer_types(config)
