"""`EvaluateCallback` in TRL's SFTTrainer, and in transformers' own Trainer."""

import pytest
import tiny
from transformers import Trainer, TrainerCallback, TrainingArguments

from lorakit import LorakitError
from lorakit.training import EvaluateCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
ROWS = [
    {"prompt": [{"role": "user", "content": word}], "completion": [{"role": "assistant", "content": "lazy " * size}]}
    for size, word in enumerate(["fox", "the dog", "sun", "warm day", "brown"], start=1)
]


def entries(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def test_it_gives_trls_own_loss_with_the_trainers_template(engine, model, tmp_path):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "Ask:" + tiny.TEMPLATE
    callback = EvaluateCallback(engine, iter(ROWS), lambda output, expected: len(output), max_tokens=3)
    steps = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    config = trl.SFTConfig(
        str(tmp_path), per_device_eval_batch_size=2, metric_for_best_model="lorakit_loss", **steps, **QUIET
    )
    data = datasets.Dataset.from_list(ROWS)
    trainer = trl.SFTTrainer(tiny.make_tuned(model), config, None, data, data, tokenizer, callbacks=[callback])
    before = engine.adapters
    trainer.train()
    losses = entries(trainer, "eval_lorakit_loss")
    assert losses == pytest.approx(entries(trainer, "eval_loss"), abs=1e-3)
    assert trainer.state.best_metric == losses[4] < losses[2]
    assert {step: report.best for step, report in callback.reports.items()} == {2: "step-2", 4: "step-4"}
    assert engine.adapters == before


def test_a_trainer_that_never_evaluates_is_scored_and_its_loggers_hear(engine, model, tmp_path):
    heard = []

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **parts):
            heard.extend((state.global_step, name) for name in logs if name in ("loss", "eval_lorakit_drift"))

    arguments = TrainingArguments(str(tmp_path), max_steps=3, logging_steps=2, save_strategy="no", **QUIET)
    data = [{"input_ids": tiny.tokens(8), "labels": tiny.tokens(8)}]
    trainer = Trainer(tiny.make_tuned(model), arguments, train_dataset=data, callbacks=[Logger()])
    trainer.add_callback(EvaluateCallback(engine, ROWS, every=2, trainer=trainer, max_tokens=3))
    trainer.train()
    assert heard == [(2, "eval_lorakit_drift"), (2, "loss"), (3, "eval_lorakit_drift")]
    assert list(entries(trainer, "eval_lorakit_exact")) == [2, 3]


def test_bad_data_is_refused_before_training(engine):
    with pytest.raises(LorakitError, match="row 5"):
        EvaluateCallback(engine, [*ROWS, {"prompt": ROWS[0]["prompt"]}])
