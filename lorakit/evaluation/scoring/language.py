"""The figures of adapters that write text."""

import math
from dataclasses import dataclass
from typing import Any

from lorakit.evaluation.candidates import Candidate
from lorakit.evaluation.data.dataset import Row
from lorakit.evaluation.metrics import Metric
from lorakit.evaluation.options import EvaluationOptions
from lorakit.evaluation.results import RowResults
from lorakit.evaluation.scoring.answers import Answer, Answerer, answer_length, expected_output
from lorakit.evaluation.scoring.likelihood import Job, Scores, score_passages
from lorakit.evaluation.scoring.passages import Passage, Reading, make_readers, read_for_each
from lorakit.evaluation.scoring.requests import Requests

# An answer that is written only to be looked at may be this much longer than twice the expected one.
_TOKENS_TO_SHOW = 32


@dataclass(frozen=True)
class TokenizedRow:
    row: Row
    readings: dict[str, Reading]  # by candidate
    expected: str
    has_room: bool  # whether the context holds an answer after its whole prompt

    @property
    def tokens(self) -> list[int]:
        return next(iter(self.readings.values())).passages[-1].tokens


class LanguageScorer:
    without_room = "These rows have only a loss and a drift, since their prompts leave no room for an answer"

    def __init__(
        self, requests: Requests, candidates: list[Candidate], metrics: list[Metric], options: EvaluationOptions
    ) -> None:
        self._requests = requests
        self._candidates = candidates
        self._base = candidates[0]
        self._metrics = metrics
        self._cuts_rows = options.max_length is not None
        self._readers = make_readers(requests.core.intake, candidates, options)
        self._answerer = Answerer(requests, options)
        self.writes_in_full = options.outputs or bool(metrics)

    def tokenize(self, row: Row) -> TokenizedRow:
        readings = read_for_each(self._readers, row.example)
        has_room = True
        # A row that was cut for its loss may have a prompt of any length.
        if self._cuts_rows or row.example.tokenized:
            one_per_reader = {self._readers[each.name]: each for each in self._candidates}.values()
            has_room = all(self._answerer.has_room(each, readings[each.name]) for each in one_per_reader)
        return TokenizedRow(row, readings, expected_output(row.example.answer), has_room)

    def score(self, rows: list[TokenizedRow]) -> list[RowResults]:
        jobs = [job for row in rows for job in self._jobs(row)]
        scores = score_passages(self._requests, self._base, jobs)
        found = {(job.candidate.name, job.passage): each for job, each in zip(jobs, scores, strict=True)}
        answers = [self._start_answers(row, found) for row in rows]
        by_candidate = [of_row[candidate.name] for candidate in self._candidates for of_row in answers if of_row]
        self._answerer.finish(by_candidate, self.writes_in_full)
        return [self._results(row, found, each) for row, each in zip(rows, answers, strict=True)]

    def write_out(self, wanted: list[tuple[TokenizedRow, str]]) -> list[Answer]:
        """The answers of these candidates, by name, for a reader to look at."""
        by_name = {candidate.name: candidate for candidate in self._candidates}
        answers = []
        for row, name in wanted:
            reading = row.readings[name]
            limit = 2 * answer_length(reading) + _TOKENS_TO_SHOW
            answer = self._answerer.start(
                by_name[name], reading, row.row.place, accepted=(), scores=None, default_limit=limit
            )
            answers.append(answer)
        self._answerer.finish(answers, in_full=True)
        return answers

    def _jobs(self, row: TokenizedRow) -> list[Job]:
        jobs = []
        for candidate in self._candidates:
            reading = row.readings[candidate.name]
            jobs += [Job(passage, candidate, row.row.place, wants_drift=True) for passage in reading.passages]
            if reading.rejected:
                jobs.append(Job(reading.rejected, candidate, row.row.place))
        return jobs

    def _start_answers(self, row: TokenizedRow, found: dict[tuple[str, Passage], Scores]) -> dict[str, Answer]:
        answers = {}
        accepted: dict[int, tuple[str, ...]] = {}  # by reading
        for candidate in self._candidates:
            reading = row.readings[candidate.name]
            if reading.prompt is None or not row.has_room:
                return {}
            if id(reading) not in accepted:
                accepted[id(reading)] = self._answerer.accepted(candidate, reading, row.expected)
            scores = found[candidate.name, reading.passages[-1]]
            answer = self._answerer.start(candidate, reading, row.row.place, accepted[id(reading)], scores)
            answers[candidate.name] = answer
        return answers

    def _results(
        self, row: TokenizedRow, found: dict[tuple[str, Passage], Scores], answers: dict[str, Answer]
    ) -> RowResults:
        results = RowResults.of(row.row, row.expected)
        for name, reading in row.readings.items():
            figures = _loss_and_drift([found[name, passage] for passage in reading.passages])
            if reading.rejected:
                margin = found[name, reading.passages[-1]].logprob - found[name, reading.rejected].logprob
                figures |= {"margin": margin, "prefers_chosen": margin > 0}
                if name != self._base.name:  # as DPO counts it: whether training moved it the right way
                    figures["reward_accuracy"] = margin > results.by_adapter[self._base.name]["margin"]
            if answer := answers.get(name):
                figures |= {"exact": answer.is_exact, "output": answer.output, "finish_reason": answer.finish_reason}
                for metric in self._metrics:
                    figures[metric.name] = metric.score(answer.output, row.expected, row.row)
            results.by_adapter[name] = figures
        return results


def _loss_and_drift(scores: list[Scores]) -> dict[str, Any]:
    tokens = sum(len(each.passage.scored) for each in scores)
    drift = sum(each.divergence for each in scores) / tokens
    return {
        "loss": -sum(each.logprob for each in scores) / tokens,
        "tokens": tokens,
        "drift": None if math.isnan(drift) else drift,
    }
