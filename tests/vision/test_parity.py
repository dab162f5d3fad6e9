"""Each family against transformers with PEFT."""

import re
import shutil

import pytest
import tiny
import tiny_vision
import torch
from tiny_vision import picture, scored

from lorakit import LorakitError, Request

A, B, C = picture(1), picture(2, (20, 44)), picture(3, (24, 24))
PROMPTS = [
    ("<s>The quick brown fox jumps over [<image> and then", [A]),
    ("<s>No image at all, only the lazy dog", []),
    ("<s>Two <image>, <image> and one more: <image> the end", [A, B, C]),
    ("<image><s>The same twice <image>.", [B, B]),
]


def test_the_default_options_give_the_same_answers(seeing, open_seeing):
    """With several images, some steps only encode."""
    default, plain = open_seeing(seeing, speculative=None), open_seeing(seeing)
    assert default.stats()["speculative"] == "ngram"
    for text, images in PROMPTS:
        ours, expected = (engine.generate(text, images=images, **scored(seeing)) for engine in (default, plain))
        assert (ours.error, ours.token_ids) == (None, expected.token_ids)


def test_one_batch_of_texts_images_and_adapters(seeing, open_seeing, backend):
    engine = open_seeing(seeing, backend=backend, max_batch_tokens=29)
    cases = [(text, images, name) for text, images in PROMPTS for name in (None, "everywhere", "language")]
    requests = [Request(text, images=images, adapter=name) for text, images, name in cases]
    for completion, (text, images, name) in zip(engine.generate(requests, **scored(seeing)), cases, strict=True):
        assert seeing.distance(completion, text, images, seeing.adapters.get(name)) < 1e-3
        if name and images == [A]:
            assert seeing.distance(completion, text, images) > 0.05
            assert seeing.distance(completion, text, [picture(9)], seeing.adapters[name]) > 0.05
    tiny.assert_nothing_held(engine)


def test_mllama_sees_a_run_of_neighbouring_images_together(vision_models, open_seeing, backend):
    model, text = vision_models("mllama"), "<s>First <image> then <image><image> and so on"
    completion = open_seeing(model, backend=backend).generate(text, images=[A, B, C], **scored(model))
    assert model.distance(completion, text, [A, B, C]) < 1e-3
    assert completion.prompt_logprobs.count(None) == 4  # the head has no image token


def test_mllama_gets_its_start_token_and_takes_a_penalty(vision_models, open_seeing):
    model = vision_models("mllama")
    completion = open_seeing(model).generate("<image>Look", images=A, repetition_penalty=1.5, **scored(model))
    assert model.distance(completion, "<image>Look", [A]) < 1e-3


PROJECTORS = {"idefics3": "connector", "gemma4": "embed_vision"}


@pytest.mark.parametrize("kind", ["bare q_proj", "dora", "biases", "saved projector", "tables"])
def test_kinds_of_adapter(seeing, make_engine, tmp_path, backend, kind):
    projector = "merger" if "qwen" in seeing.family else PROJECTORS.get(seeing.family, "multi_modal_projector")
    config = {
        "bare q_proj": {"target_modules": ["q_proj", "k_proj"]},
        "dora": {"target_modules": "all-linear", "use_dora": True},
        "biases": {"bias": "all"},
        "saved projector": {"modules_to_save": [projector]},
        "tables": {"target_modules": ["embed_tokens", "lm_head"]},
    }[kind]
    if seeing.family == "gemma4" and kind in ("bare q_proj", "biases", "saved projector"):
        # PEFT cannot wrap the projections of its tower, only the `linear` inside each.
        config["target_modules"] = r".*language_model.*[qk]_proj|.*[qk]_proj\.linear"
    adapter, (text, images) = seeing.make_adapter(tmp_path, **config), PROMPTS[0]
    engine = make_engine(seeing.folder, adapters={"it": adapter}, backend=backend)
    tuned, base = engine.generate([Request(text, adapter="it"), text], images=images, **scored(seeing))
    assert seeing.distance(tuned, text, images, adapter) < 1e-3
    assert seeing.distance(base, text, images) < 1e-3
    assert seeing.distance(tuned, text, images) > 0.05


OLD_LAYOUTS = {
    "llava": [
        (r"model\.language_model", "language_model.model"),
        (r"model\.vision_tower", "vision_tower.vision_model"),
        (r"model\.multi_modal", "multi_modal"),
    ],
    "mllama": [(r"model\.language_model", "language_model.model"), (r"model\.(vision_model|multi_modal)", r"\1")],
    "qwen2_5_vl": [(r"model\.language_model", "model"), (r"model\.visual", "visual")],
}


@pytest.mark.parametrize("family", OLD_LAYOUTS)
def test_an_older_layout_of_keys_reads_the_same(vision_models, open_seeing, tmp_path, family):
    model = vision_models(family)
    old = shutil.copytree(model.adapters["everywhere"], tmp_path / "old")

    def rename(key):
        plain = key.removeprefix("base_model.model.")
        (renamed,) = [re.sub(f"^{new}", was, plain) for new, was in OLD_LAYOUTS[family] if re.match(new, plain)]
        return f"base_model.model.{renamed}"

    tiny.edit_tensors(old / "adapter_model.safetensors", lambda saved: {rename(key): saved[key] for key in saved})
    engine = open_seeing(model)
    engine.load_adapter("old", old)
    first, second = (engine.chat("Hi", images=[A], adapter=name, **scored(model)) for name in ("old", "everywhere"))
    assert tiny.essence(first) == tiny.essence(second)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"kind": "SmolVLM"}),
        ("llava", {"tower": "siglip_vision_model", "strategy": "full", "model_type": "qwen2"}),
        ("llava", {"model_type": "granite", "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
        ("llava", {"model_type": "gemma2", "tie_word_embeddings": True}),
    ],
)
def test_variants(make_engine, tmp_path, family, options):
    model, (text, images) = tiny_vision.Model(tmp_path, family, **options), PROMPTS[2]
    assert model.distance(make_engine(tmp_path).generate(text, images=images, **scored(model)), text, images) < 1e-3


def test_a_blend_acts_on_the_tower(tiled, open_seeing):
    text, images = PROMPTS[0]
    blend = {"everywhere": 1.0, "language": 1e-6}
    completion = open_seeing(tiled).generate(text, images=images, adapter=blend, **scored(tiled))
    assert tiled.distance(completion, text, images, tiled.adapters["everywhere"]) < 1e-3


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"target_modules": ["patch_embedding"]}, "patch_embedding.*convolution"),
        ({"target_modules": ["q_proj"], "alora_invocation_tokens": [5]}, "activated LoRA on a vision tower"),
    ],
)
def test_what_a_tower_cannot_take_is_refused(tiled, open_seeing, tmp_path, config, cause):
    with pytest.raises(LorakitError, match=cause):
        open_seeing(tiled).load_adapter("it", tiled.make_adapter(tmp_path, **config))


def test_an_embedding_takes_in_its_images(seeing, open_seeing):
    text, images = PROMPTS[0]
    inputs = seeing.processor(text=text, images=[images], return_tensors="pt")
    with torch.no_grad():
        hidden = seeing.oracle()(**inputs, output_hidden_states=True).hidden_states[-1][0]
    found = open_seeing(seeing, max_batch_tokens=13).embed(text, images=images, pooling="mean")
    assert found[0] == pytest.approx(torch.nn.functional.normalize(hidden.mean(0), dim=0).numpy(), abs=1e-4)
