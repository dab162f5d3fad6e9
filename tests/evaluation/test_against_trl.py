"""The loss is the eval_loss of TRL's own trainers, for each form of data."""

import os
import re

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import tiny
import tiny_tasks
from examples_to_score import CHATS, PAIRS, PLAIN, QUESTIONS, SYSTEM, assistant, user
from peft import PeftModel
from transformers import AutoTokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

TAGGED = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{%- generation %}{{ message.content }}</s>{% endgeneration -%}"
    "{% else %}{{ message.content }}</s>{% endif %}{{ between }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
COMPLETIONS = [
    {"prompt": [SYSTEM, user(question)], "completion": [assistant(answer)]} for question, answer in QUESTIONS
]
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False}


def trainer_for(rows, tuned, tokenizer, folder, kind="SFT", **arguments):
    data = datasets.Dataset.from_list(rows)
    config = getattr(trl, f"{kind}Config")(str(folder), **QUIET | {"per_device_eval_batch_size": 64} | arguments)
    trainer_class = getattr(trl, f"{kind}Trainer")
    return trainer_class(tuned, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)


def figures(report, name):
    return next(line for line in report.summary() if line["name"] == name)


@pytest.fixture
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model, pad_token="</s>")


@pytest.mark.parametrize(
    ("rows", "theirs", "ours"),
    [
        pytest.param(PLAIN, {}, {}, id="plain"),
        pytest.param(COMPLETIONS, {}, {}, id="chat"),
        pytest.param(COMPLETIONS, {"per_device_eval_batch_size": 2}, {"eval_batch_size": 2}, id="batches"),
        pytest.param(PLAIN, {"max_length": 24}, {"max_length": 24}, id="cut"),
        pytest.param(CHATS, {}, {"loss_on": "all"}, id="whole chats"),
        pytest.param([{"text": row["prompt"] + row["completion"]} for row in PLAIN], {}, {}, id="text"),
    ],
)
def test_the_loss_is_the_trainers(engine, model, adapters, tokenizer, tmp_path, rows, theirs, ours):
    trainer = trainer_for(rows, tiny.oracle(model, adapters["wide"]), tokenizer, tmp_path, **theirs)
    expected = trainer.evaluate()["eval_loss"]
    report = engine.evaluate(rows, "wide", **ours)
    assert figures(report, "wide")["loss"] == pytest.approx(expected, abs=1e-4)
    assert abs(figures(report, "base")["loss"] - expected) > 0.01
    tokenized = engine.evaluate(trainer.eval_dataset, trainer, eval_batch_size=ours.get("eval_batch_size"))
    assert figures(tokenized, "live")["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("brings_template", [False, True])
def test_every_turn_of_the_assistant_counts(engine, model, scratch_adapter, tokenizer, tmp_path, brings_template):
    """The base's template has no tags. The adapter's own writes something after each turn, which they leave out."""
    tokenizer.chat_template = TAGGED
    variables = {"between": "\n\n"} if brings_template else None
    if brings_template:
        (scratch_adapter / "chat_template.jinja").write_text(TAGGED)
    rows = [row | {"chat_template_kwargs": variables} if variables else row for row in CHATS]
    trainer = trainer_for(rows, tiny.oracle(model, scratch_adapter), tokenizer, tmp_path, assistant_only_loss=True)
    expected = pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)
    for data, options in (rows, {}), (CHATS, {"chat_template_kwargs": variables}):
        assert figures(engine.evaluate(data, scratch_adapter, **options), "scratch")["loss"] == expected
    assert figures(engine.evaluate(rows, scratch_adapter, loss_on="last"), "scratch")["loss"] != expected


def test_a_training_folder_gives_the_losses_in_its_log(engine, model, tokenizer, tmp_path):
    steps = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "learning_rate": 0.01}
    trainer = trainer_for(PLAIN, tiny.make_tuned(model), tokenizer, tmp_path, per_device_eval_batch_size=2, **steps)
    trainer.train()
    trainer.save_model()
    logged = {
        f"checkpoint-{entry['step']}": entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry
    }

    report = engine.evaluate(PLAIN, tmp_path)
    losses = {line["name"]: line["loss"] for line in report.summary() if line["name"] != "base"}
    assert losses == pytest.approx(logged, abs=1e-4)
    assert "the same as checkpoint-2" in " ".join(str(report).split())
    by_token = engine.evaluate(PLAIN, tmp_path, eval_batch_size=0)
    assert abs(figures(by_token, "checkpoint-1")["loss"] - logged["checkpoint-1"]) > 1e-3


@pytest.mark.parametrize(
    ("rows", "theirs", "ours"),
    [
        (CHATS, {}, {"loss_on": "all"}),
        (CHATS, {"assistant_only_loss": True}, {}),
        (PLAIN, {"completion_only_loss": False, "max_length": 24}, {"loss_on": "all", "max_length": 24}),
    ],
)
def test_a_loss_unlike_the_logged_one_names_the_options_that_give_that(
    engine, model, tokenizer, tmp_path, rows, theirs, ours
):
    tokenizer.chat_template = TAGGED
    steps = {"max_steps": 1, "eval_steps": 1, "eval_strategy": "steps"}
    trainer = trainer_for(rows, tiny.make_tuned(model), tokenizer, tmp_path, **steps, **theirs)
    trainer.train()
    (logged,) = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)

    def advice(report):
        return re.findall(r"For that figure, .* \(in Python, (.+)\)", "\n".join(report.to_dict()["notes"]))

    assert advice(engine.evaluate(rows, tmp_path)) == [f"{name}={value!r}" for name, value in ours.items()]
    followed = engine.evaluate(rows, tmp_path, **ours)
    assert figures(followed, "checkpoint-1")["loss"] == pytest.approx(logged, abs=1e-4)
    assert advice(followed) == []


def test_pairs_count_as_in_dpo(engine, model, adapters, tokenizer, tmp_path):
    trainer = trainer_for(PAIRS, tiny.oracle(model, adapters["plain"]), tokenizer, tmp_path, "DPO", beta=1.0)
    trainer.model.delete_adapter("ref")  # a copy of the adapter, which would stand in for the base
    expected = trainer.evaluate()
    report = engine.evaluate(PAIRS, "plain")
    assert figures(report, "plain")["reward_accuracy"] == pytest.approx(expected["eval_rewards/accuracies"])
    margin = sum(row["margin"] for row in report.rows("plain")) / len(PAIRS)
    assert margin == pytest.approx(expected["eval_logps/chosen"] - expected["eval_logps/rejected"], abs=1e-3)


def test_a_reward_model_has_its_trainers_loss(engine, model, task_adapters, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="!")
    base = tiny_tasks.classifier_base(model, labels=1, pad_token_id=tokenizer.pad_token_id)
    tuned = PeftModel.from_pretrained(base, task_adapters["reward"])
    expected = trainer_for(PAIRS, tuned, tokenizer, tmp_path, "Reward").evaluate()
    found = figures(engine.evaluate(PAIRS, task_adapters["reward"]), "reward")
    assert found["loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert found["prefers_chosen"] == pytest.approx(expected["eval_accuracy"])
