"""A model that is still in memory answers as its checkpoint will."""

import pytest
import tiny
import torch
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from lorakit import LorakitError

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
