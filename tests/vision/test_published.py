"""The families that are published with towers, and what is particular to each."""

import shutil

import pytest
import tiny
import tiny_vision
from tiny_vision import CLOSING, IMAGE, picture, scored

from lorakit import LorakitError, Request
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.lora.source import open_source

A, B = picture(1), picture(2, (20, 44))
TEXT = "<s>The quick brown fox [<image>, <image> and then"


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_5"])
def test_a_batch_in_small_steps_equals_peft_and_each_request_alone(vision_models, open_seeing, compiled, family):
    model = vision_models(family)
    cases = [(TEXT, [A, B], name) for name in (None, "everywhere", "language")] + [(tiny.TEXT, [], "everywhere")]
    requests = [Request(text, images=images, adapter=name) for text, images, name in cases]
    engine, cold = open_seeing(model, max_batch_tokens=11), open_seeing(model, prefix_caching=False)
    assert engine.stats()["backend"] == "cpu"
    together = engine.generate(requests, **scored(model))
    for completion, request, (text, images, name) in zip(together, requests, cases, strict=True):
        assert model.distance(completion, text, images, model.adapters.get(name)) < 1e-3
        assert tiny.essence(completion) == tiny.essence(cold.generate(request, **scored(model)))
    assert model.distance(together[1], TEXT, [A, B]) > 0.05

    settings = scored(model) | {"prompt_logprobs": False, "adapter": "everywhere"}
    for images in ([A, B], [A, picture(3, B.size)]):
        again = engine.generate(TEXT + " some more", images=images, **settings)
        assert again.cached_tokens > 0
        assert tiny.essence(again) == tiny.essence(cold.generate(TEXT + " some more", images=images, **settings))
    tiny.assert_nothing_held(engine)


@pytest.fixture
def gemma(vision_models):
    return vision_models("gemma3")


def test_a_hit_may_end_among_tokens_that_see_each_other(gemma, open_seeing, compiled):
    engine, settings = open_seeing(gemma), scored(gemma) | {"prompt_logprobs": False, "images": A}
    first, second = (engine.generate("<s>The XYZ <image>", **settings) for _ in range(2))
    run = [position for position, token in enumerate(first.prompt_token_ids) if token == IMAGE - 1]
    assert second.cached_tokens in run[1:]
    assert tiny.essence(first) == tiny.essence(second)


def test_preemption_keeps_an_image_whole(gemma, open_seeing, compiled):
    requests = [Request(TEXT, images=[picture(seed), B]) for seed in range(3)]
    settings = scored(gemma) | {"max_tokens": 40}
    tight = open_seeing(gemma, kv_cache_tokens=208, max_batch_tokens=7, speculative="ngram")
    expected = open_seeing(gemma).generate(requests, **settings)
    assert list(map(tiny.essence, tight.generate(requests, **settings))) == list(map(tiny.essence, expected))
    assert tight.stats()["preemptions"] > 0
    tiny.assert_nothing_held(tight)


def test_what_would_cut_or_join_such_tokens_is_refused(gemma, open_seeing, tmp_path):
    engine = open_seeing(gemma)
    with pytest.raises(LorakitError, match="no other between them"):
        engine.generate([5, *[IMAGE - 1] * 50, 5], images=[A, B])
    invoked = {"target_modules": ["up_proj"], "alora_invocation_tokens": [IMAGE - 1, CLOSING]}
    engine.load_adapter("it", gemma.make_adapter(tmp_path, **invoked))
    with pytest.raises(LorakitError, match="begins inside an image"):
        engine.generate("<image>", images=A, adapter="it")


def test_gemmas_projector_may_be_saved_whole(gemma, open_seeing, tmp_path):
    tuned = tiny.make_tuned(gemma.oracle(), modules_to_save=["multi_modal_projector"])
    tuned.save_pretrained(tmp_path)
    engine = open_seeing(gemma)
    for source in (tmp_path, tuned):
        engine.load_adapter("it", source)
        completion = engine.generate(TEXT, images=[A, B], adapter="it", **scored(gemma))
        assert gemma.distance(completion, TEXT, [A, B], tmp_path) < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_any_shape_of_image_is_taken(vision_models, open_seeing, family):
    engine = open_seeing(vision_models(family))
    for size in ((1, 1), (1, 2000), (2000, 3)):
        assert engine.chat("Hi", images=picture(1, size), max_tokens=1).error is None


def test_max_image_tiles_limits_pixtrals_area(vision_models, open_seeing, monkeypatch):
    monkeypatch.setattr("lorakit.models.vision.families.mistral3.TILE_PIXELS", 16 * 16)
    engines = (open_seeing(vision_models("mistral3"), max_image_tiles=tiles) for tiles in (None, 2))
    answers = [engine.chat("Hi", images=picture(1, (80, 40)), max_tokens=1) for engine in engines]
    assert [answer.prompt_token_ids.count(IMAGE) for answer in answers] == [15, 8]


@pytest.mark.parametrize(("kind", "medium"), [("input_audio", "audio"), ("audio", "audio"), ("video_url", "video")])
def test_audio_and_video_are_refused_by_name(gemma, open_seeing, kind, medium):
    with pytest.raises(LorakitError, match=f"is {medium}, which lorakit does not take"):
        open_seeing(gemma).chat([{"role": "user", "content": [{"type": kind}]}])


def test_without_a_processor_the_text_works(gemma, make_engine, tmp_path):
    folder = shutil.copytree(gemma.folder, tmp_path / "model")
    (folder / "processor_config.json").unlink()
    engine = make_engine(folder, adapters=gemma.adapters)
    completion = engine.generate(tiny.TEXT, adapter="everywhere", **scored(gemma))
    assert gemma.distance(completion, tiny.TEXT, [], gemma.adapters["everywhere"]) < 1e-3
    with pytest.raises(LorakitError, match=r"has no processor_config\.json"):
        engine.chat("Hi", images=A)


def test_gemma_4_leaves_out_its_audio_tower(make_engine, tmp_path):
    """As the small ones are: with audio, and with images whose tokens see only earlier ones."""
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
    model = tiny_vision.Model(tmp_path / "model", "gemma4", audio=audio, use_bidirectional_attention=None)
    adapter = model.make_adapter(tmp_path / "all", target_modules="all-linear")
    engine = make_engine(model.folder, adapters={"it": adapter})
    text = TEXT + " <global-img> or"  # which is its token for audio, and is embedded as padding
    completion = engine.generate(text, images=[A, B], adapter="it", **scored(model))
    assert model.distance(completion, text, [A, B], adapter) < 1e-3
    with pytest.raises(LorakitError, match=r"does nothing here.*audio_tower"):
        engine.load_adapter("deaf", model.make_adapter(tmp_path / "audio", target_modules=r".*audio_tower.*\.linear"))


@pytest.mark.filterwarnings("ignore:.*It was trained on")  # the copy has other bytes
def test_qwen3_vls_experts_are_read_as_they_are_published(vision_models, make_engine, tmp_path):
    model = vision_models("qwen3_vl_moe")
    folder = tiny_vision.with_transposed_experts(model.folder, tmp_path / "model")
    adapter = model.make_adapter(tmp_path / "adapter", target_modules=["qkv"], target_parameters=tiny_vision.STACKS)
    for source in (model.folder, folder):
        engine = make_engine(source, adapters={"it": adapter})
        completion = engine.generate(TEXT, images=[A, B], adapter="it", **scored(model))
        assert model.distance(completion, TEXT, [A, B], adapter) < 1e-3


def test_nf4_leaves_whole_the_projector_that_transformers_does(vision_models, compiled):
    source = open_source(vision_models("gemma4").adapters["everywhere"])
    assert compare_with_peft(source, None, ["The quick fox"], 1e-3, False, "nf4")["ok"]
