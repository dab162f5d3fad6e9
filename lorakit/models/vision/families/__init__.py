"""The families of vision model, a file for each."""

from lorakit.models.vision.families.base import VisionFamily
from lorakit.models.vision.families.idefics3 import Idefics3
from lorakit.models.vision.families.llava import Llava
from lorakit.models.vision.families.mllama import Mllama
from lorakit.models.vision.families.qwen2_5_vl import Qwen25VL

# By the model_type in config.json.
VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "qwen2_5_vl": Qwen25VL,
    "mllama": Mllama,
}
