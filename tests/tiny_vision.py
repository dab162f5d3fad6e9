"""Tiny random vision models of each family, and transformers with PEFT as their oracle."""

import shutil
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import ClassVar

import numpy as np
import tiny
import torch
import transformers as hf
from peft import PeftModel
from PIL import Image
from transformers.models.auto.image_processing_auto import get_image_processor_class_from_name

FAMILIES = ["idefics3", "llava", "qwen2_5_vl", "mllama"]
SPECIALS = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<video>", "<image>"]
IMAGE = tiny.VOCABULARY + len(SPECIALS) - 1
# Like LLaVA's, it reads only lists of parts.
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}[<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}</s>{% endfor %}<s>assistant\n"
)
TEXT = tiny.SHAPE | {"vocab_size": IMAGE + 1}
TOWER = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2, "patch_size": 4, "image_size": 24}
TOWER |= {"initializer_range": 0.15}


def pil_processor(name, **options):
    return get_image_processor_class_from_name(f"{name}ImageProcessorPil")(**options)


def idefics3(tokenizer, kind="Idefics3"):
    vision = TOWER | {"num_attention_heads": 2}
    config = getattr(hf, f"{kind}Config")(
        text_config=TEXT | {"model_type": "llama"}, vision_config=vision, image_token_id=IMAGE, pad_token_id=2
    )
    images = pil_processor(kind, size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=TEMPLATE)


def llava(tokenizer, tower="clip_vision_model", strategy="default", **text):
    vision = TOWER | {"model_type": tower, "num_attention_heads": 2}
    options = {"vision_feature_select_strategy": strategy}
    text = TEXT | {"model_type": "llama"} | text
    config = hf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE, **options)
    images = pil_processor("CLIP", size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24})
    extra = int(tower == "clip_vision_model")
    return config, hf.LlavaProcessor(
        images, tokenizer, 4, chat_template=TEMPLATE, num_additional_image_tokens=extra, **options
    )


class QwenWithoutVideo(hf.Qwen2_5_VLProcessor):
    """Its video half needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.image_token_id = "<image>", IMAGE
        self.video_token, self.video_token_id = "<video>", IMAGE - 1
        hf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen2_5_vl(tokenizer):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 3]}
    vision = {"depth": 2, "hidden_size": 24, "intermediate_size": 37, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 72, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.15}
    config = hf.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=IMAGE - 1,
    )
    images = pil_processor("Qwen2VL", patch_size=2, size={"shortest_edge": 64, "longest_edge": 640})
    return config, QwenWithoutVideo(images, tokenizer, TEMPLATE)


def mllama(tokenizer):
    tokenizer.image_token, tokenizer.image_token_id = "<image>", IMAGE
    text = TEXT | {"vocab_size": IMAGE, "num_hidden_layers": 4, "cross_attention_layers": [1, 3]}
    vision = TOWER | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = hf.MllamaConfig(
        text_config=text, vision_config=vision | {"vision_output_dim": 48}, image_token_index=IMAGE
    )
    images = pil_processor("Mllama", size={"height": 24, "width": 24})
    return config, hf.MllamaProcessor(images, tokenizer, chat_template=TEMPLATE)


GEMMA = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 2}
# The two tokens around an image's own.
OPENING, CLOSING = IMAGE - 4, IMAGE - 3


def gemma3(tokenizer, **text):
    """Its placeholder is the token that opens an image, so "<image>" is that one here."""
    names = {"boi_token": "<image>", "eoi_token": SPECIALS[1], "image_token": "<video>"}
    tokenizer._set_model_specific_special_tokens(names)
    config = hf.Gemma3Config(
        text_config=TEXT | GEMMA | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 16} | text,
        vision_config=TOWER | {"num_attention_heads": 2, "image_size": 40, "vision_use_head": False},
        mm_tokens_per_image=25,
        boi_token_index=IMAGE,
        eoi_token_index=CLOSING,
        image_token_index=IMAGE - 1,
    )
    images = pil_processor("Gemma3", size={"height": 40, "width": 40})
    return config, hf.Gemma3Processor(images, tokenizer, TEMPLATE, image_seq_length=25)


class Gemma4WithoutVideo(hf.Gemma4Processor):
    text_kwargs: ClassVar = {}  # it pads by default, and our tokenizer cannot

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.image_token_id = "<image>", IMAGE
        self.boi_token, self.eoi_token = self.boa_token, self.eoa_token = SPECIALS[:2]
        self.video_token = self.video_token_id = self.audio_token = self.audio_token_id = None
        hf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def gemma4(tokenizer, audio=None, **text):
    per_layer = {"vocab_size_per_layer_input": IMAGE + 1, "hidden_size_per_layer_input": 10}
    own = {"global_head_dim": 16, "final_logit_softcapping": 5.0, "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2, "patch_size": 2, "head_dim": 12}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pooling_kernel_size": 2, "standardize": True}
    vision |= {"position_embedding_size": 160, "use_clipped_linears": True, "initializer_range": 0.15}
    config = hf.Gemma4Config(
        text_config=TEXT | GEMMA | per_layer | own | text,
        vision_config=vision,
        audio_config=audio,
        boi_token_id=OPENING,
        eoi_token_id=CLOSING,
        image_token_id=IMAGE,
        video_token_id=IMAGE - 1,
        audio_token_id=IMAGE - 2,
    )
    images = pil_processor("Gemma4", patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    return config, Gemma4WithoutVideo(images, tokenizer, TEMPLATE)


def mistral3(tokenizer, **text):
    tokenizer.add_special_tokens({"additional_special_tokens": [*SPECIALS, "[IMG_BREAK]", "[IMG_END]"]})
    config = hf.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "vocab_size": IMAGE + 3, "sliding_window": None} | text,
        vision_config=TOWER | {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 12},
        image_token_index=IMAGE,
    )
    images = pil_processor("Pixtral", patch_size=4, size={"longest_edge": 40})
    return config, pixtral_processor()(images, tokenizer, 4, 2, TEMPLATE, image_token="<image>")


def pixtral_processor():
    """It imports one function from a module that needs torchvision. Its twin for Pillow has the same."""
    name = "transformers.models.pixtral.image_processing_pixtral"
    if not find_spec("torchvision"):
        sys.modules[name] = import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    return import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor


DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA_NET |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}


def qwen3_vl(tokenizer, kind="Qwen3VL", **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}
    vision = {"depth": 2, "hidden_size": 24, "intermediate_size": 37, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 72, "num_position_embeddings": 25, "initializer_range": 0.15}
    if "VL" in kind:
        vision["deepstack_visual_indexes"] = [0, 1]
    config = getattr(hf, f"{kind}Config")(
        text_config=TEXT | {"rope_parameters": rope} | text,
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=IMAGE - 1,
    )
    images = pil_processor("Qwen2VL", patch_size=2, size={"shortest_edge": 64, "longest_edge": 640})
    return config, QwenWithoutVideo(images, tokenizer, TEMPLATE)


def qwen3_5(tokenizer, kind="Qwen3_5", **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    return qwen3_vl(tokenizer, kind, **DELTA_NET | {"rope_parameters": rope} | text)


STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def qwen3_vl_moe(tokenizer):
    return qwen3_vl(tokenizer, "Qwen3VLMoe", **EXPERTS)


def with_transposed_experts(source, folder):
    """A copy as Qwen3-VL is published, unlike what transformers saves."""
    shutil.copytree(source, folder)
    tiny.edit_tensors(
        folder / "model.safetensors",
        lambda saved: {key: each.mT.contiguous() if ".experts." in key else each for key, each in saved.items()},
    )
    return folder


def qwen3_5_moe(tokenizer):
    return qwen3_5(tokenizer, "Qwen3_5Moe", shared_expert_intermediate_size=20, **EXPERTS)


class Oracle:
    def __init__(self, folder, processor):
        self.folder, self.processor = folder, processor

    def oracle(self, adapter=None):
        base = hf.AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation="eager"
        )
        return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()

    def make_adapter(self, folder, seed=1, **config):
        return tiny.make_adapter(self.oracle(), folder, seed, **config)

    def distance(self, completion, text, images, adapter=None):
        """The largest difference from the oracle in any log-probability of the prompt or the answer."""
        inputs = dict(self.processor(text=text, images=[images] if images else None, return_tensors="pt"))
        assert inputs["input_ids"][0].tolist() == completion.prompt_token_ids
        tokens, added = torch.tensor(completion.prompt_token_ids + completion.token_ids), len(completion.token_ids)
        for name in {"attention_mask", "cross_attention_mask", "mm_token_type_ids", "token_type_ids"} & set(inputs):
            inputs[name] = torch.cat([inputs[name], *[inputs[name][:, -1:]] * added], dim=1)
        with torch.no_grad():
            logits = self.oracle(adapter)(**inputs | {"input_ids": tokens[None]}).logits[0]
        scores = completion.prompt_logprobs[1:] + completion.logprobs
        pairs = zip(scores, logits.log_softmax(-1), tokens[1:], strict=False)
        return max(abs(score - float(row[token])) for score, row, token in pairs if token < len(row))


class Model(Oracle):
    def __init__(self, folder, family, **options):
        tokenizer = tiny.make_tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": SPECIALS})
        config, processor = globals()[family](tokenizer, **options)
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(config)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                # Gates start shut, and norms and projectors at values that would hide a mistake.
                parameter.add_(
                    (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter) + ("gate" in name[-5:])
                )
            for name, buffer in model.named_buffers():
                if name.endswith(("_min", "_max")):  # what Gemma 4's tower clips to
                    buffer.fill_(2 if name.endswith("_max") else -1.5)
                elif name.endswith(("std_bias", "std_scale", "layer_scalar")):
                    buffer.add_(0.2 * torch.randn_like(buffer))
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        super().__init__(folder, processor)
        self.family = family


def picture(seed, size=(50, 31)):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


# A random model would say the image token now and then, which the oracle cannot be given as text.
def scored(model):
    return tiny.SCORED | {"logit_bias": {} if model.family == "mllama" else {IMAGE: -100, IMAGE - 1: -100}}
