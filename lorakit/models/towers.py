"""Models that are published with towers: what runs of each, judged from its config alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lorakit.base.errors import Detail, ModelError, first_line
from lorakit.base.hub import Repository
from lorakit.lora.base import plain_name, ties_head
from lorakit.models import families
from lorakit.models.decoder import DecoderParts

# Without an image or audio, each of these is its language model and a head. Others may change
# positions, masks or embeddings, so they run on transformers' own layers.
PLAIN_ON_TEXT = (
    "audioflamingo3",
    "cosmos3_omni",
    "deepseek_vl",
    "deepseek_vl_hybrid",
    "fun_asr_nano",
    "gemma4_unified",
    "glmasr",
    "got_ocr2",
    "granite_speech",
    "granite_speech_plus",
    "idefics2",
    "internvl",
    "janus",
    "lfm2_vl",
    "lfm3_vl",
    "lighton_ocr",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "llava_onevision1_5",
    "minicpm_ocr",
    "minicpmv4_6",
    "minicpmv4_7",
    "moss_transcribe_diarize",
    "musicflamingo",
    "omniasr",
    "ovis2",
    "ovis2_5",
    "pp_chart2table",
    "qianfan_ocr",
    "qwen2_audio",
    "qwen3_asr",
    "vibevoice_asr",
    "video_llama_3",
    "video_llava",
    "vipllava",
    "voxtral",
)
# The head is the whole model's own. Only these do to the logits what their language model's head would.
_SCALES_LOGITS = ("granite_speech", "granite_speech_plus", "llava_next")
_GEMMA_4 = ("gemma4", "gemma4_unified")
_CAPS_LOGITS = _GEMMA_4
# Mllama keeps these in its language model, but only an image's rows go through them.
_READ_IMAGES = ("cross_attn.k_proj", "cross_attn.v_proj", "cross_attn.k_norm")
# transformers' classes for a model that writes text, the most usual first.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)


def has_towers(config: Any) -> bool:
    return config.get_text_config() is not config


def obstacle(config: Any) -> str | None:
    """Why lorakit's decoder cannot run the text of a model, with towers or without, if it cannot."""
    text_obstacle = families.obstacle_to_decoder(config.get_text_config())
    if text_obstacle or not has_towers(config):
        return text_obstacle
    if config.model_type in PLAIN_ON_TEXT or config.model_type in _vision_families():
        return None
    return f"lorakit's decoder does not know the model type {config.model_type!r}"


def obstacle_to_images(config: Any) -> str | None:
    """Why the model takes only text, if it does."""
    if not has_towers(config):
        return "it has no vision tower"
    family = _vision_families().get(config.model_type)
    if family is None:
        known = ", ".join(_vision_families())
        return f"lorakit does not run the towers of {config.model_type}, only those of {known}"
    if config.vision_config is None:
        return "it has no vision tower"
    return obstacle(config) or family.obstacle(config)


def takes_images(config: Any) -> bool:
    return obstacle_to_images(config) is None


def language_config(config: Any) -> Any:
    """That of the language model, which is told whether the whole model ties its head."""
    text_config = config.get_text_config()
    text_config.tie_word_embeddings = ties_head(config)
    return text_config


def with_own_head(parts: DecoderParts, config: Any) -> DecoderParts:
    if config.model_type not in _SCALES_LOGITS:
        parts = replace(parts, logit_scale=1.0)
    if config.model_type not in _CAPS_LOGITS:
        parts = replace(parts, logit_cap=0.0)
    return parts


def stand_in_tokens(config: Any) -> dict[int, int]:
    """Placeholders that the model embeds as another token."""
    if config.model_type in _GEMMA_4:  # for an image, that shows in the embeddings for each layer
        placeholders = config.image_token_id, config.video_token_id, config.audio_token_id
        return dict.fromkeys(placeholders, config.text_config.pad_token_id or 0)
    if config.model_type == "gemma3" and config.image_token_id >= config.text_config.vocab_size:
        return {config.image_token_id: 0}
    return {}


def model_class(config: Any) -> Any:
    """transformers' auto class for the whole model with its head."""
    import transformers

    # Mistral 4 has no towers, yet only the class for models with images knows it.
    if has_towers(config) or type(config) not in transformers.AutoModelForCausalLM._model_mapping:
        for name in _AUTO_CLASSES:
            auto_class = getattr(transformers, name)
            if type(config) in auto_class._model_mapping:
                return auto_class
    return transformers.AutoModelForCausalLM


def build_skeleton(repository: Repository, config: Any) -> Any:
    """transformers' whole model, with shapes and no values."""
    try:
        with torch.device("meta"):
            return model_class(config).from_config(config, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds
        raise ModelError(repository.label, " cannot be built: ", Detail(first_line(error)), ".") from error


def key_renamer(repository: Repository, config: Any) -> Callable[[str], str]:
    """Gives the plain name for a key in the files of a model with towers."""
    if config.model_type in PLAIN_ON_TEXT:  # their files have layouts that `plain_name` does not know
        return renamer_for(build_skeleton(repository, config))
    return plain_name


def renamer_for(skeleton: Any) -> Callable[[str], str]:
    """Gives the plain name of the parameter that transformers would load a key into."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(skeleton) if isinstance(each, WeightRenaming)]
    parameters = skeleton.state_dict()
    return lambda key: plain_name(rename_source_key(key, renamings, [], skeleton.base_model_prefix, parameters)[0])


def never_quantized(repository: Repository, config: Any) -> frozenset[str]:
    """transformers leaves a model's last module whole. With a tied head, that may be a projector."""
    from transformers.quantizers.base import get_keys_to_not_convert

    return frozenset(map(plain_name, get_keys_to_not_convert(build_skeleton(repository, config))))


def tower_modules(repository: Repository, config: Any) -> frozenset[str]:
    """The plain names of all modules beside the language model and its head."""
    skeleton = build_skeleton(repository, config)
    of_text = {*skeleton.get_decoder().modules(), skeleton.get_output_embeddings()}
    names = {module: plain_name(name) for name, module in skeleton.named_modules()}
    return frozenset(name for module, name in names.items() if module not in of_text or name.endswith(_READ_IMAGES))


def audio_modules(repository: Repository, config: Any) -> frozenset[str]:
    """Those of `tower_modules` that are not loaded even when the model takes images."""
    parts = tuple(f"model.{part}" for part in _vision_families()[config.model_type].unused_parts)
    return frozenset(name for name in tower_modules(repository, config) if name.startswith(parts))


def _vision_families() -> dict[str, Any]:
    # Imported here, so that a text model does not load Pillow.
    from lorakit.models.vision.families import VISION_FAMILIES

    return VISION_FAMILIES
