"""A model that is still in memory answers as its checkpoint will."""

import pytest
import tiny
import tiny_recurrent
import tiny_types
import torch
from peft import LoraConfig
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from lorakit import LorakitError
from lorakit.lora.live import checksum

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUESTION = "Is this <urgent>?"


@pytest.fixture
def tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<urgent>"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    return tokenizer


@pytest.fixture
def grown(model, tokenizer):
    return tiny.make_tuned(tiny.oracle(model, vocabulary=len(tokenizer)), modules_to_save=["embed_tokens", "lm_head"])


def make_trainer(model, folder, **parts):
    return Trainer(model, TrainingArguments(folder, use_cpu=True, report_to=[]), **parts)


def reply(engine, name):
    completion = engine.chat(QUESTION, adapter=name, **tiny.SCORED)
    return completion.prompt_token_ids, tiny.essence(completion)


@pytest.mark.parametrize("part", ["processing_class", "data_collator"])
def test_a_trainer_answers_as_its_checkpoint(engine, grown, tokenizer, tmp_path, part):
    parts = {"processing_class": tokenizer, "data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    trainer = make_trainer(grown, tmp_path, **{part: parts[part]})
    trainer.save_model()
    engine.load_adapter("live", trainer)
    engine.load_adapter("saved", tmp_path)
    assert reply(engine, "live") == reply(engine, "saved")
    assert reply(engine, "live")[0] == tokenizer.encode(f"Q: {QUESTION} A:")
    ended = engine.chat(QUESTION, adapter="live", logit_bias={tokenizer.eos_token_id: 100}, max_tokens=3)
    assert ended.finish_reason == "stop"


def test_a_bare_model_takes_a_copy_of_its_tokenizer(engine, grown, tokenizer):
    engine.load_adapter("live", grown, tokenizer=tokenizer)
    expected = tokenizer.encode(f"Q: {QUESTION} A:")
    tokenizer.chat_template = "changed"
    tokenizer.add_tokens(["Is this"])
    completion = engine.chat(QUESTION, adapter="live", **tiny.SCORED)
    assert completion.prompt_token_ids == expected
    assert tiny.distance(completion, grown) < 1e-3


def test_a_model_inside_data_parallel_is_unwrapped(engine, model):
    engine.load_adapter("live", torch.nn.DataParallel(tiny.make_tuned(model)))
    assert reply(engine, "live") == reply(engine, "plain")


def test_what_cannot_be_used_is_refused_by_name(engine, model, adapters, grown, tokenizer, tmp_path):
    for source, given, message in [
        (grown, None, "resized to 302 tokens.*tokenizer="),
        (make_trainer(grown, tmp_path), None, "resized to 302 tokens"),
        (grown, "a/folder", "tokenizer must be a transformers tokenizer"),
        (adapters["plain"], tokenizer, "tokenizer= is for a live model"),
        (make_trainer(tiny.oracle(model), tmp_path), None, "has no adapter"),
        (tiny.oracle(model), None, "a PeftModel or a Trainer, not a value of type LlamaForCausalLM"),
    ]:
        with pytest.raises(LorakitError, match=message):
            engine.load_adapter("live", source, tokenizer=given)
    assert "live" not in engine.adapters


def one_value(name):
    def change(model):
        model.get_parameter(name).data.view(-1)[-3] += 3  # which leaves no mark on the tensor

    return change


def in_place(model):
    with torch.no_grad():
        model.get_parameter("model.layers.1.mlp.down_proj.base_layer.weight")[40] += 0.3


def through_numpy(model):
    model.get_parameter("model.layers.1.mlp.down_proj.base_layer.weight").numpy()[40] += 0.3


def unfrozen(model):
    weight = model.get_parameter("model.layers.0.mlp.up_proj.base_layer.weight").requires_grad_()
    weight.data[50] += 0.3


def merged_into(model):
    weight = model.get_parameter("model.layers.0.self_attn.k_proj.base_layer.weight")
    weight.data += 0.05 * torch.randn_like(weight)


def untied(model):
    model.model.embed_tokens.weight = torch.nn.Parameter(model.lm_head.weight * 1.2, requires_grad=False)


CHANGES = [
    one_value("model.embed_tokens.weight"),
    one_value("lm_head.weight"),
    one_value("model.norm.weight"),
    one_value("model.layers.1.self_attn.o_proj.base_layer.bias"),
    one_value("model.layers.0.self_attn.v_proj.base_layer.weight"),
    in_place,
    through_numpy,
    unfrozen,
    merged_into,
    untied,
]


@pytest.mark.parametrize("tied", [False, True])
def test_no_change_to_the_base_is_missed(make_engine, tmp_path, tied):
    folder = tiny.make_model(tmp_path, tie_word_embeddings=tied, attention_bias=True)
    engine = make_engine(folder)
    prompt = [299, *tiny.tokens(20), 299]
    for change in CHANGES:
        live = tiny.make_tuned(folder)
        engine.load_adapter("live", live)
        before = engine.generate(prompt, adapter="live", **tiny.SCORED)
        change(live.get_base_model())
        engine.load_adapter("live", live)
        after = engine.generate(prompt, adapter="live", **tiny.SCORED)
        assert tiny.distance(after, live) < 1e-3 < tiny.distance(before, live), change
        assert after.adapter_version != before.adapter_version


def test_a_change_is_seen_at_the_first_load_and_so_is_its_undoing(make_engine, model):
    engine = make_engine()
    live = tiny.make_tuned(model)
    weight = live.get_base_model().get_parameter("model.layers.0.self_attn.v_proj.base_layer.weight")
    for _ in range(2):
        weight.data[-1].neg_()
        engine.load_adapter("live", live)
        assert tiny.distance(engine.generate(tiny.tokens(20), adapter="live", **tiny.SCORED), live) < 1e-3
    engine.load_adapter("fresh", tiny.make_tuned(model))
    assert reply(engine, "live") == reply(engine, "fresh")


def test_a_change_that_no_adapter_can_carry_is_refused_by_name(make_engine, tmp_path):
    folder = tiny_recurrent.make_model(tmp_path, "qwen3_5")
    engine = make_engine(folder)
    for leaf in ("A_log", "dt_bias", "conv1d.weight"):
        live = tiny.make_tuned(folder, target_modules="all-linear")
        engine.load_adapter("live", live)
        one_value(f"model.layers.0.linear_attn.{leaf}")(live.get_base_model())
        with pytest.raises(LorakitError, match=f"layers.0.linear_attn.{leaf}"):
            engine.load_adapter("live", live)


@pytest.mark.filterwarnings("ignore:.*transformers' own layers")
def test_so_is_one_to_a_tensor_that_has_another_name_in_the_files(make_engine, tmp_path):
    folder = tiny_types.make_model(tmp_path, "nemotron_h")
    engine = make_engine(folder, dtype="bfloat16")
    live = tiny.make_tuned(folder, target_modules=["q_proj"])
    engine.load_adapter("live", live)
    one_value("model.layers.0.mixer.A_log")(live.get_base_model())
    with pytest.raises(LorakitError, match="A_log is not that of the engine's base"):
        engine.load_adapter("live", live)


@pytest.mark.parametrize("count", [7, 8192, 40_001])
def test_the_checksum_of_a_device_sees_what_a_plain_sum_misses(monkeypatch, count):
    monkeypatch.setattr(checksum, "_RUNS_AT_ONCE", 2)
    values = torch.randn(count + 1, generator=torch.Generator().manual_seed(0)).bfloat16()[1:]  # not aligned
    before = checksum.sums_of_runs(values)
    assert torch.equal(checksum.sums_of_runs(values.clone()), before)
    swapped, negated, last = values.clone(), values.clone(), values.clone()
    swapped[[0, 4]] = values[[4, 0]]
    negated[[1, 3]] *= -1
    last.view(torch.int16)[-1] ^= 1
    assert not any(torch.equal(checksum.sums_of_runs(each), before) for each in (swapped, negated, last))


@pytest.mark.parametrize("live_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unchanged_base_is_not_copied_in_any_type(make_engine, model, tmp_path, dtype, live_dtype):
    live = tiny.make_tuned(tiny.oracle(model, dtype=live_dtype))
    live.save_pretrained(tmp_path)
    engine = make_engine(dtype=dtype, adapters={"saved": tmp_path})
    engine.load_adapter("live", live)
    versions = [engine.generate("Hi", adapter=name, max_tokens=1).adapter_version for name in ("live", "saved", None)]
    assert versions[0] == versions[1] != versions[2] is None


def test_an_adapter_that_is_merged_for_the_moment_acts_once(engine, model):
    live = tiny.make_tuned(model)
    live.merge_adapter()
    engine.load_adapter("live", live)
    assert reply(engine, "live") == reply(engine, "plain")


def test_a_tokenizer_that_changes_between_loads_is_read_again(engine, model):
    live = tiny.make_tuned(model)
    tokenizer = tiny.make_tokenizer()
    engine.load_adapter("live", live, tokenizer=tokenizer)
    tokenizer.chat_template = "Now {{ messages[0].content }}"
    engine.load_adapter("live", live, tokenizer=tokenizer)
    assert engine.render("this", adapter="live") == "Now this"
    tokenizer.eos_token = "<s>"
    engine.load_adapter("live", live, tokenizer=tokenizer)
    assert engine.chat("Hi", adapter="live", logit_bias={0: 100}, max_tokens=3).token_ids == [0]


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "v_proj"], "bias": "all"},
        {"modules_to_save": ["mlp", "lm_head"], "target_modules": ["v_proj"], "lora_bias": True},
        {"trainable_token_indices": [5, 7]},
        {"velora_config": {}},
        {"monteclora_config": {}},
    ],
    ids=lambda config: next(iter(config)),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:peft")
def test_only_the_active_adapter_is_taken_whatever_its_kind(make_engine, tmp_path, config):
    folder = tiny.make_model(tmp_path, tie_word_embeddings=True, attention_bias=True)
    live = tiny.make_tuned(folder, **config)
    live.add_adapter("other", LoraConfig(target_modules=["v_proj"], modules_to_save=["norm"], init_lora_weights=False))
    live.set_adapter("default")
    engine = make_engine(folder)
    engine.load_adapter("live", live.eval())
    assert tiny.distance(engine.generate([5, 7, *tiny.tokens(9)], adapter="live", **tiny.SCORED), live) < 1e-3


def assert_live_is_saved(engine, live, folder):
    live.save_pretrained(folder)
    engine.load_adapter("live", live)
    engine.load_adapter("saved", folder)
    first, second = (engine.generate("Hi", adapter=name, max_tokens=1) for name in ("live", "saved"))
    assert first.adapter_version == second.adapter_version


def test_an_unchanged_tower_is_not_copied(make_engine, seeing, tmp_path):
    live = tiny.make_tuned(seeing.oracle(), target_modules="all-linear")
    assert_live_is_saved(make_engine(seeing.folder), live, tmp_path)


@pytest.mark.filterwarnings("ignore:.*transformers' own layers")
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_other_layouts_of_weights_are_not_taken_for_changes(make_engine, tmp_path, family):
    folder = tiny.make_model(tmp_path / "model", family)
    live = tiny.make_tuned(folder, target_modules="all-linear")
    assert_live_is_saved(make_engine(folder), live, tmp_path / "adapter")
