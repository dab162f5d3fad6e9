"""Each model with towers whose text is on the fast path, against PEFT. Run it with `make test-towers`."""

import json
import subprocess
from pathlib import Path

import pytest
import tiny
import transformers as hf
import trl
from tiny_towers import check_text_only, make_wrapper
from tiny_vision import DELTA_NET, scored
from vision.test_parity import (  # noqa: F401
    PROMPTS,
    test_an_embedding_takes_in_its_images,
    test_kinds_of_adapter,
    test_one_batch_of_texts_images_and_adapters,
    test_the_default_options_give_the_same_answers,
)

from lorakit.models.towers import PLAIN_ON_TEXT

HYBRID = {"layer_types": ["conv", "full_attention"]}
TEXT = {"granite": {"logits_scaling": 3.0}, "lfm2": HYBRID, "lfm3": HYBRID, "qwen3_5_text": DELTA_NET}
# These configs check that the tower's rows have the decoder's width.
TOWERS = {
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 72}},
    "llava_onevision1_5": {"vision_config": {"out_hidden_size": 72}},
}
# Published templates, as TRL keeps them, and their placeholders.
TEMPLATES = {
    "gemma3": ("gemma3", "<start_of_image>"),
    "gemma4": ("gemma4", "<|image|>"),
    "mistral3": ("mistral_medium_3_5", "[IMG]"),
    "qwen3_vl": ("qwen3_vl", "<|image_pad|>"),
    "qwen3_5": ("qwen3_5_think", "<|image_pad|>"),
}


@pytest.fixture(params=["gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def seeing(request, vision_models):
    """`make test` gives the tests that are imported above only the older families."""
    return vision_models(request.param)


def lorakit(*arguments):
    return subprocess.run([tiny.COMMAND, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_chat_in_the_published_template(vision_models, open_seeing, family):
    model, (name, placeholder) = vision_models(family), TEMPLATES[family]
    template = (
        (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text().replace(placeholder, "<image>")
    )
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "A fox."}]},
        {
            "role": "user",
            "content": [{"type": "text", "text": "And"}, {"type": "image"}, {"type": "text", "text": "?"}],
        },
    ]
    engine, images = open_seeing(model), PROMPTS[2][1][:2]
    engine.tokenizer.chat_template = template
    text = model.processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
    assert model.distance(engine.chat(messages, images=images, **scored(model)), text, images) < 1e-3


def test_verify_and_merge(seeing, make_engine, tmp_path):
    adapter, (text, images) = seeing.adapters["everywhere"], PROMPTS[0]
    assert json.loads(lorakit("adapters", "verify", adapter, "--json"))["ok"]
    lorakit("adapters", "merge", adapter, tmp_path / "merged")
    completion = make_engine(tmp_path / "merged").generate(text, images=images, **scored(seeing))
    assert seeing.distance(completion, text, images, adapter) < 1e-3


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "nf4"}], ids=str)
def test_rounded_weights_give_the_same_bits_in_any_steps(seeing, open_seeing, options):
    text, images = PROMPTS[2]
    engines = (open_seeing(seeing, max_batch_tokens=rows, **options) for rows in (9, 256))
    answers = [engine.generate(text, images=images, adapter="everywhere", **scored(seeing)) for engine in engines]
    assert answers[0].error is None
    assert tiny.essence(answers[0]) == tiny.essence(answers[1])


@pytest.mark.parametrize("model_type", PLAIN_ON_TEXT)
def test_text_equals_peft(make_engine, tmp_path, model_type):
    text_type = hf.AutoConfig.for_model(model_type).get_text_config().model_type
    folder = make_wrapper(tmp_path / "model", model_type, text_type, TOWERS.get(model_type), **TEXT.get(text_type, {}))
    check_text_only(make_engine(folder, backend="cpu"), folder, tmp_path / "adapter")
    (folder / "model.safetensors").unlink()  # some are hundreds of megabytes
