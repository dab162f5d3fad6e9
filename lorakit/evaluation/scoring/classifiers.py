"""The figures of classifiers and reward models, and of the language models that stand beside them.

A language model, such as the base, has no head. It picks the label, or the answer, that it is likeliest to write.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lorakit.base.dataset_fields import Fields
from lorakit.base.errors import ContextOverflowError
from lorakit.engine.sequence import Sequence
from lorakit.evaluation.candidates import Candidate
from lorakit.evaluation.data.cells import Text
from lorakit.evaluation.data.chats import as_messages, is_chat, prompt_messages
from lorakit.evaluation.data.dataset import Row
from lorakit.evaluation.data.examples import Example
from lorakit.evaluation.metrics import Metric
from lorakit.evaluation.options import EvaluationError, EvaluationOptions
from lorakit.evaluation.results import RowResults
from lorakit.evaluation.scoring.answers import expected_output
from lorakit.evaluation.scoring.labels import Target, class_figures, is_single_label, label_figures, target_of
from lorakit.evaluation.scoring.likelihood import Job, score_passages
from lorakit.evaluation.scoring.passages import Passage, RowTooLongError, make_readers, read_for_each
from lorakit.evaluation.scoring.requests import Requests
from lorakit.lora.tasks.classifier import ClassifierHead
from lorakit.results import Classification


@dataclass(frozen=True)
class ClassifiedRow:
    row: Row
    tokens: list[int]
    targets: dict[str, Target]  # by classifier. A pair has none
    choices: dict[str, list[Passage]]  # by language model: each label, or the two answers
    has_room: bool  # whether the context holds a choice after the whole text


class ClassifierScorer:
    writes_in_full = False
    without_room = "Only adapters with a head scored these rows, which are too long to read uncut"

    def __init__(
        self, requests: Requests, candidates: list[Candidate], metrics: list[Metric], options: EvaluationOptions
    ) -> None:
        self._requests = requests
        self._candidates = candidates
        self._metrics = metrics
        self._options = options
        self._heads = {each: each.capabilities.head for each in candidates if each.capabilities.head}
        self._first_classifier = next(iter(self._heads))
        self._writers = [each for each in candidates if "generate" in each.capabilities.tasks]
        self._readers = make_readers(
            requests.core.intake, self._writers, replace(options, loss_on="last", max_length=None)
        )

    def tokenize(self, row: Row) -> ClassifiedRow:
        example = row.example
        targets = {}
        for candidate, head in self._heads.items():
            if example.rejected is None:
                targets[candidate.name] = target_of(example, head, candidate.name)
            elif len(head.labels) != 1:
                raise EvaluationError(
                    f"A pair needs a reward model, and {candidate.name} has {len(head.labels)} labels."
                )
        sequences = [sequence for candidate in self._heads for sequence in self._sequences(candidate, example)]
        try:
            choices = self._choices(example)
        except (RowTooLongError, ContextOverflowError):
            if self._options.max_length is None:
                raise
            # A head can read a text that is cut. A language model's choice comes at its end.
            return ClassifiedRow(row, sequences[0].tokens, targets, {}, has_room=False)
        return ClassifiedRow(row, sequences[0].tokens, targets, choices, has_room=True)

    def score(self, rows: list[ClassifiedRow]) -> list[RowResults]:
        logits = self._classify(rows) | self._weigh_choices(rows)
        return [self._results(row, logits) for row in rows]

    def _choices(self, example: Example) -> dict[str, list[Passage]]:
        if example.rejected is not None:
            pairs = read_for_each(self._readers, example)
            return {name: [each.passages[-1], each.rejected] for name, each in pairs.items() if each.rejected}
        head = self._heads[self._first_classifier]
        choices: dict[str, list[Passage]] = {}
        if not is_single_label(head):
            return choices
        for label in head.labels:
            for name, reading in read_for_each(self._readers, replace(example, answer=label)).items():
                choices.setdefault(name, []).append(reading.passages[-1])
        return choices

    def _sequences(self, candidate: Candidate, example: Example) -> list[Sequence]:
        assert example.prompt is not None
        texts: list[Text] = [example.prompt]
        settings: Fields = {"truncate_prompt_tokens": self._options.max_length}
        answers = [] if example.rejected is None else [example.answer, example.rejected]
        # A classifier reads plain text as it is, though the language models beside it need their template.
        if is_chat(example, self._options, has_template=False):
            prompt = prompt_messages(example)
            texts = [[*prompt, *as_messages(answer, "assistant")] for answer in answers] or [prompt]
            settings |= example.settings
        elif answers:  # TRL's RewardTrainer ends them so
            end = candidate.chat_tokenizer.tokenizer.eos_token or ""
            texts = [f"{example.prompt}{answer}".removesuffix(end) + end for answer in answers]
        return [self._requests.classification(candidate, text, settings) for text in texts]

    def _classify(self, rows: list[ClassifiedRow]) -> dict[tuple[int, str], list[float]]:
        """By row and classifier: the logits of its text, or the rewards of its two answers."""
        queued = []
        for candidate in self._heads:
            for each in rows:
                queued += [(each.row, candidate, one) for one in self._sequences(candidate, each.row.example)]
        completions = self._requests.run([one for _, _, one in queued], [row.place for row, _, _ in queued])
        logits: dict[tuple[int, str], list[float]] = {}
        for (row, candidate, sequence), completion in zip(queued, completions, strict=True):
            result = sequence.task.result(completion) if sequence.task else None
            assert isinstance(result, Classification)
            logits.setdefault((row.index, candidate.name), []).extend(result.logits)
        return logits

    def _weigh_choices(self, rows: list[ClassifiedRow]) -> dict[tuple[int, str], list[float]]:
        """By row and language model: the log-probability of each choice."""
        queued = []
        for each in rows:
            for candidate in self._writers:
                passages = each.choices.get(candidate.name, [])
                queued += [(each.row.index, Job(passage, candidate, each.row.place)) for passage in passages]
        scores = score_passages(self._requests, self._candidates[0], [job for _, job in queued])
        logprobs: dict[tuple[int, str], list[float]] = {}
        for (index, job), each_scores in zip(queued, scores, strict=True):
            logprobs.setdefault((index, job.candidate.name), []).append(each_scores.logprob)
        return logprobs

    def _results(self, each: ClassifiedRow, logits: dict[tuple[int, str], list[float]]) -> RowResults:
        row = each.row
        first_target = each.targets.get(self._first_classifier.name)
        expected = first_target.text if first_target else expected_output(row.example.answer)
        results = RowResults.of(row, expected)
        for candidate in self._candidates:
            found = logits.get((row.index, candidate.name))
            head = self._heads.get(candidate)
            figures: dict[str, Any] = {}
            if found and first_target is None:
                figures = _pair_figures(found, head)
            elif found and first_target:
                target = each.targets.get(candidate.name, first_target)
                figures = self._figures_of_text(found, head, target, row)
            results.by_adapter[candidate.name] = figures
        return results

    def _figures_of_text(
        self, logits: list[float], head: ClassifierHead | None, target: Target, row: Row
    ) -> dict[str, Any]:
        """Without a head, the `logits` are the log-probabilities of the first classifier's labels."""
        if head:
            figures = label_figures(np.array(logits), head, target)
        else:
            figures = class_figures(np.array(logits), self._heads[self._first_classifier].labels, target)
        for metric in self._metrics:
            figures[metric.name] = metric.score(figures["output"], target.text, row)
        return figures


def _pair_figures(scores: list[float], head: ClassifierHead | None) -> dict[str, Any]:
    chosen, rejected = scores
    margin = chosen - rejected
    figures = {"margin": margin, "prefers_chosen": margin > 0}
    if head:  # RewardTrainer's loss. A language model's margin is on another scale
        figures["loss"] = float(np.logaddexp(0, -margin))
    return figures
