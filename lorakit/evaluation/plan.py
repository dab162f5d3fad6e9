"""Everything about an evaluation that can be checked before a model is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lorakit.base.checks import Checker
from lorakit.evaluation.data.dataset import Dataset, read_dataset
from lorakit.evaluation.data.examples import Example
from lorakit.evaluation.metrics import Metric, parse_metrics
from lorakit.evaluation.options import EvaluationError, EvaluationOptions

if TYPE_CHECKING:
    from lorakit.engine.core import EngineCore

_OF_PAIRS = ("prefers_chosen", "reward_accuracy")

_check = Checker(EvaluationError)


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    metrics: list[Metric]
    options: EvaluationOptions
    figures: list[str]  # that its rows may give, in the order of a report's columns
    first: Example

    def leaves_text_plain(self) -> bool:
        """Whether the user may have expected the chat template, and not have got it."""
        example = self.first
        is_plain = isinstance(example.prompt, str) and isinstance(example.answer, str)
        asks_for_chat = example.system is not None or bool(example.images) or example.label is not None
        return is_plain and not asks_for_chat and self.options.chat is None

    def fitting(self, core: EngineCore, names: list[str]) -> list[str]:
        """Those of the engine's adapters that can score these rows."""
        fitting = []
        for name in names:
            capabilities = core.capabilities(name)
            head = capabilities.head
            if head is None:
                fits = "generate" in capabilities.tasks
            elif self.first.rejected is not None:
                fits = len(head.labels) == 1
            else:
                is_score = isinstance(self.first.label, float)
                fits = self.first.label is not None and (len(head.labels) > 1 or is_score)
            if fits:
                fitting.append(name)
        return fitting


def make_plan(data: object, metric: object, given: Mapping[str, Any]) -> Plan:
    options = EvaluationOptions.parse(given)
    metrics = parse_metrics(metric)
    figures = ["loss", "exact", *(each.name for each in metrics), *_OF_PAIRS, "drift"]
    _check.choice("rank_by", options.rank_by, figures)
    dataset = read_dataset(data, options, keep_columns=any(each.takes_row for each in metrics))

    has_pairs = has_prompts = False
    for row in dataset.rows:
        has_pairs |= row.example.rejected is not None
        has_prompts |= bool(row.example.prompt)
    if options.rank_by in _OF_PAIRS and not has_pairs:
        raise EvaluationError(f"Ranking by {options.rank_by} needs rows with chosen and rejected answers.")
    if (metrics or options.rank_by == "exact") and not has_prompts:
        raise EvaluationError("These rows are texts with no prompt, so there is no answer to match or to measure.")
    return Plan(dataset, metrics, options, figures, next(iter(dataset.rows)).example)
