"""Scores a model while it trains."""

import sys
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lorakit.api import Engine
from lorakit.base.checks import Checker
from lorakit.base.dataset_fields import without_nulls
from lorakit.display.wording import BASE
from lorakit.evaluation.options import EvaluationError
from lorakit.evaluation.plan import make_plan
from lorakit.evaluation.report import Report

# A Trainer puts "eval_" before its metric_for_best_model.
_PREFIX = "eval_lorakit_"

_check = Checker(EvaluationError)


class EvaluateCallback(TrainerCallback):
    """Runs `engine.evaluate` on the model of any `Trainer`, with the trainer's tokenizer.

    It scores whenever the trainer evaluates or saves, after the last step, and every `every` steps if that is given.
    The figures go into the trainer's `log_history`. With `trainer`, they reach its loggers too, such as TensorBoard.
    `options` are those of `engine.evaluate`.
    """

    def __init__(
        self,
        engine: Engine,
        data: Any,
        metric: Any = None,
        *,
        every: int | None = None,
        trainer: Any = None,
        **options: Any,
    ) -> None:
        if not isinstance(engine, Engine):
            raise _check.refuse("engine", "a lorakit.Engine", engine)
        self.reports: dict[int, Report] = {}  # by step
        self._engine = engine
        self._data = list(data) if isinstance(data, Iterator) else data  # it is read each time
        self._metric = metric
        self._every = None if every is None else _check.whole("every", every, 1)
        self._trainer = trainer
        self._options = without_nulls(options)
        self._is_training = False
        self._scored_step: int | None = None
        # A bad row should show now, and not after an hour of training.
        self._figures = [*make_plan(self._data, metric, options).figures, "worse_rows"]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_training = True
        self._scored_step = None

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_training = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        is_due = self._every is not None and state.global_step % self._every == 0
        if is_due or _is_milestone(control):
            self._score(args, state, parts)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if _is_milestone(control):
            self._score(args, state, parts)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._score(args, state, parts)
        # The trainer picks its best checkpoint from this very dict.
        parts["metrics"].update(self._logs(state.global_step))

    def _score(self, args: TrainingArguments, state: TrainerState, parts: dict[str, Any]) -> None:
        step = state.global_step
        # Outside training, other weights may have been loaded under the same step.
        if self._is_training and step == self._scored_step:
            return
        # The batches over which the trainer averages its own eval_loss.
        options: dict[str, Any] = {"eval_batch_size": args.per_device_eval_batch_size, "progress": False}
        options |= self._options
        adapters = {f"step-{step}": parts["model"]}
        tokenizer = parts.get("processing_class")
        self.reports[step] = self._engine.evaluate(self._data, adapters, self._metric, tokenizer=tokenizer, **options)
        self._scored_step = step

        logs = self._logs(step)
        state.log_history.append(logs | {"epoch": state.epoch or 0, "step": step})
        if self._trainer is not None:
            # With a control of its own, since logging clears the flag by which the trainer logs this step's loss.
            self._trainer.callback_handler.on_log(args, state, TrainerControl(), logs)
        elif state.is_world_process_zero:
            shown = ", ".join(f"{name.removeprefix(_PREFIX)} {value:.4g}" for name, value in logs.items())
            tqdm.write(f"lorakit, step {step}: {shown}", file=sys.stderr)

    def _logs(self, step: int) -> dict[str, float]:
        line = next(line for line in self.reports[step].summary() if line["name"] != BASE)
        return {f"{_PREFIX}{name}": line[name] for name in self._figures if line.get(name) is not None}


def _is_milestone(control: TrainerControl) -> bool:
    """The trainer's own callback has set these for this step by now."""
    return control.should_evaluate or control.should_save or control.should_training_stop
