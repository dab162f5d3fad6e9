"""Each model with towers whose text is on the fast path, against PEFT. Run it with `make test-towers`."""

import json
from pathlib import Path

import pytest
import tiny
import tiny_vision
import transformers as hf
import trl
from tiny_towers import check_text_only, make_wrapper
from tiny_vision import DELTA_NET, GEMMA, scored
from typer.testing import CliRunner
from vision.test_parity import (  # noqa: F401
    PROMPTS,
    test_an_embedding_takes_in_its_images,
    test_kinds_of_adapter,
    test_one_batch_of_texts_images_and_adapters,
    test_the_default_options_give_the_same_answers,
)

from lorakit.cli.main import app
from lorakit.models.towers import PLAIN_ON_TEXT

HYBRID = {"layer_types": ["conv", "full_attention"]}
TEXT = {"granite": {"logits_scaling": 3.0}, "lfm2": HYBRID, "lfm3": HYBRID, "qwen3_5_text": DELTA_NET}
TEXT["gemma4_unified_text"] = GEMMA | {"global_head_dim": 16, "final_logit_softcapping": 5.0}
# These configs check that the tower's rows have the decoder's width.
TOWERS = {
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 72, "intermediate_size": 18}},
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
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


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


SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
LARGE = GEMMA_4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "gemma3": ("gemma3", {"head_dim": 256, "sliding_window": 40}),
    "small gemma4": ("gemma4", GEMMA_4 | {"num_kv_shared_layers": 2, "use_bidirectional_attention": None}),
    "shared keys, both ways": ("gemma4", GEMMA_4 | {"num_kv_shared_layers": 2}),
    "large gemma4": ("gemma4", LARGE),
    "gemma4 with experts": (
        "gemma4",
        LARGE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "ministral3": (
        "mistral3",
        {"model_type": "ministral3", "head_dim": 128, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"head_dim": 128, "num_hidden_layers": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    ),
    "qwen3_5": ("qwen3_5", {"head_dim": 256, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_published_kinds_and_head_sizes(make_engine, tmp_path, backend, variant):
    (family, options), (text, images) = VARIANTS[variant], PROMPTS[2]
    model = tiny_vision.Model(tmp_path / "model", family, **options)
    adapter = model.make_adapter(tmp_path / "adapter", target_modules="all-linear")
    engine = make_engine(model.folder, adapters={"it": adapter}, backend=backend, max_batch_tokens=29)
    completion = engine.generate(text, images=images, adapter="it", **scored(model))
    assert model.distance(completion, text, images, adapter) < 1e-3


def test_it_is_outlined_without_its_weights(seeing):
    assert "fast" in lorakit("models", seeing.folder)


@pytest.mark.filterwarnings("ignore:.*It was trained on")  # the copy has other bytes
def test_qwen3_vls_experts_are_merged_as_they_are_published(vision_models, make_engine, tmp_path):
    model, (text, images) = vision_models("qwen3_vl_moe"), PROMPTS[0]
    folder = tiny_vision.with_transposed_experts(model.folder, tmp_path / "model")
    adapter = model.make_adapter(tmp_path / "adapter", target_parameters=tiny_vision.STACKS)
    lorakit("adapters", "merge", adapter, tmp_path / "merged", "--model", folder)
    completion = make_engine(tmp_path / "merged").generate(text, images=images, **scored(model))
    assert model.distance(completion, text, images, adapter) < 1e-3


def test_it_drafts_for_itself(seeing, open_seeing):
    text, images = PROMPTS[0]
    drafted = open_seeing(seeing, speculative=str(seeing.folder), speculative_tokens=3, max_batch_tokens=9)
    answers = [engine.generate(text, images=images, **scored(seeing)) for engine in (drafted, open_seeing(seeing))]
    assert tiny.essence(answers[0]) == tiny.essence(answers[1])
    assert sum(counts["proposed"] for counts in drafted.stats()["drafts"].values()) > 0


def test_verify_on_a_quantised_base(seeing):
    assert json.loads(lorakit("adapters", "verify", seeing.adapters["everywhere"], "--quantize", "nf4", "--json"))["ok"]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_an_adapter_of_qwens_causal_class(vision_models, make_engine, tmp_path, family):
    """`AutoModelForCausalLM` opens the published files without their tower."""
    model = vision_models(family)
    adapter = tiny.make_adapter(model.folder, tmp_path / "adapter", target_modules="all-linear")
    tuned = tiny.oracle(model.folder, adapter)
    lorakit("adapters", "merge", adapter, tmp_path / "merged")
    tiny.oracle(model.folder).save_pretrained(tmp_path / "alone")
    model.processor.tokenizer.save_pretrained(tmp_path / "alone")
    for folder, source in ((model.folder, adapter), (model.folder, tuned), (tmp_path / "alone", adapter)):
        engine = make_engine(folder, adapters={"it": source})
        assert tiny.distance(engine.generate(tiny.TEXT, adapter="it", **scored(model)), tuned) < 1e-3
    assert tiny.distance(make_engine(tmp_path / "merged").generate(tiny.TEXT, **scored(model)), tuned) < 1e-3
    assert json.loads(lorakit("adapters", "verify", adapter, "--json"))["ok"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_classifier(vision_models, tmp_path, family):
    base = hf.AutoModelForSequenceClassification.from_pretrained(vision_models(family).folder, num_labels=3)
    tiny.make_adapter(base, tmp_path, task_type="SEQ_CLS")
    assert json.loads(lorakit("adapters", "verify", tmp_path, "--json"))["ok"]


def test_gemmas_saved_projector_is_verified_and_merged(vision_models, make_engine, tmp_path):
    model, (text, images) = vision_models("gemma3"), PROMPTS[0]
    adapter = model.make_adapter(tmp_path / "adapter", modules_to_save=["multi_modal_projector"])
    lorakit("adapters", "convert", adapter, tmp_path / "plain")
    assert json.loads(lorakit("adapters", "verify", tmp_path / "plain", "--json"))["ok"]
    lorakit("adapters", "merge", adapter, tmp_path / "merged")
    completion = make_engine(tmp_path / "merged").generate(text, images=images, **scored(model))
    assert model.distance(completion, text, images, adapter) < 1e-3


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
