"""The families of vision model, a file for each."""

from lorakit.models.vision.families.base import VisionFamily
from lorakit.models.vision.families.gemma3 import Gemma3
from lorakit.models.vision.families.gemma4 import Gemma4
from lorakit.models.vision.families.idefics3 import Idefics3
from lorakit.models.vision.families.llava import Llava
from lorakit.models.vision.families.mistral3 import Mistral3
from lorakit.models.vision.families.mllama import Mllama
from lorakit.models.vision.families.qwen2_5_vl import Qwen25VL
from lorakit.models.vision.families.qwen3_vl import Qwen3VL

# By the model_type in config.json.
VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "mistral3": Mistral3,
    "mllama": Mllama,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_5": Qwen25VL,
    "qwen3_5_moe": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
}
