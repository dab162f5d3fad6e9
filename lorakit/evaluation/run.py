"""The course of an evaluation: check everything, score the rows a few at a time, and rank."""

import heapq
import traceback
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from tqdm import tqdm

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.display.findings import SHOWN_ROWS, Findings
from lorakit.display.wording import BASE, clipped
from lorakit.engine.core import EngineCore
from lorakit.evaluation.candidates import Candidate, load_candidates
from lorakit.evaluation.options import EvaluationError
from lorakit.evaluation.plan import Plan
from lorakit.evaluation.ranking import rank
from lorakit.evaluation.report import Report
from lorakit.evaluation.results import RowResults, worse_rows
from lorakit.evaluation.scoring.answers import MISMATCH
from lorakit.evaluation.scoring.classifiers import ClassifierScorer
from lorakit.evaluation.scoring.language import LanguageScorer
from lorakit.evaluation.scoring.requests import Requests
from lorakit.evaluation.sources import list_sources
from lorakit.evaluation.spool import Spool
from lorakit.evaluation.trainer_loss import explain_differences, shared_batch_size
from lorakit.evaluation.training_runs import logged_loss
from lorakit.tracing.prefix_match import common_prefix_length

# The rows that are scored together fill about this many steps. More would only take more of the KV cache.
_STEPS_IN_A_CHUNK = 8
# Writing answers out adds one token to each in a step, so it needs more of them to fill one.
_STEPS_IN_A_WRITTEN_CHUNK = 32
_SECONDS_BEFORE_PROGRESS = 2
_LONGEST_LIST_IN_A_NOTE = 200  # in characters


def evaluate(core: EngineCore, plan: Plan, adapters: object, tokenizer: object = None) -> Report:
    """With None for `adapters`, all of the engine's that fit the data."""
    core.driver.refuse_inside_hook()
    try:
        with closing(Requests(core)) as requests:
            return _Run(requests, plan, notes=[]).report(adapters, tokenizer)
    except KeyboardInterrupt as interrupt:
        # A notebook keeps the traceback, whose frames would keep every checkpoint's weights.
        traceback.clear_frames(interrupt.__traceback__)
        raise


@dataclass(frozen=True)
class _Run:
    requests: Requests
    plan: Plan
    notes: list[str]

    def report(self, adapters: object, tokenizer: object) -> Report:
        plan = self.plan
        candidates = self._candidates(adapters, tokenizer)
        scorer = self._scorer(candidates)
        rows = self._tokenize(scorer)
        results = self._score(scorer, rows, len(candidates))

        batch_size = 0
        if isinstance(scorer, LanguageScorer):
            batch_size = self._follow_the_runs(candidates, rows)
        if places := [row.row.place for row in rows if not row.has_room]:
            self.notes.append(f"{scorer.without_room}: {_listed(places)}.")
        lines, figures = rank(candidates, results, plan.figures, plan.options.rank_by, batch_size)
        subject = next((line["name"] for line in lines if line["name"] != BASE), BASE)
        if isinstance(scorer, LanguageScorer):
            results = self._with_shown_answers(scorer, rows, results, subject, figures)
            if names := [line["name"] for line in lines if line["drift"] is None]:
                self.notes.append(f"There is no drift for {_listed(names)}: every row has a token that the base lacks.")
        self._note_rounding()

        findings = Findings(
            model=self.requests.core.model.name,
            data=plan.dataset.bad_rows.source,
            row_count=len(results),
            rank_by=plan.options.rank_by,
            figures=figures,
            adapters=lines,
            worse=[row.side_by_side(subject, BASE) for row in _worst(results, subject, figures)],
            skipped=sorted(plan.dataset.bad_rows.found, key=itemgetter("row")),
            notes=self.notes,
        )
        return Report(findings, results)

    def _note_rounding(self) -> None:
        core = self.requests.core
        if quantization := core.model.quantization:
            self.notes.append(f"The base is quantised ({quantization}).")
        if (dtype := core.stats()["dtype"]) != "float32":
            self.notes.append(
                f"Computed in {dtype}, whose rounding shows in the loss. For the last digits, set dtype to float32."
            )

    def _candidates(self, adapters: object, tokenizer: object) -> list[Candidate]:
        core = self.requests.core
        known = core.registry.names()
        if adapters is None:
            adapters = self.plan.fitting(core, known)
        candidates = load_candidates(core, list_sources(adapters, known), tokenizer, self.notes)
        for candidate in candidates[1:]:
            if candidate.capabilities.main_task == "embed":
                noun = candidate.capabilities.noun
                raise EvaluationError(f"{candidate.name} is {noun}, which gives neither answers nor labels to score.")
        return candidates

    def _scorer(self, candidates: list[Candidate]) -> LanguageScorer | ClassifierScorer:
        plan = self.plan
        base = candidates[0]
        if not any(candidate.capabilities.head for candidate in candidates):
            base.capabilities.require("generate", None)
            if any(candidate.template for candidate in candidates) and plan.leaves_text_plain():
                self.notes.append("Plain prompts were read without the chat template, as in TRL. To use it, set chat.")
            if plan.first.prompt is None and plan.first.tokenized is None:
                self.notes.append("Texts without a prompt were scored whole. If a column has answers, name it.")
            return LanguageScorer(self.requests, candidates, plan.metrics, plan.options)
        if not base.capabilities.head:
            self.notes.append("The base has no head. It picks the label or the answer that it is likeliest to write.")
        return ClassifierScorer(self.requests, candidates, plan.metrics, plan.options)

    def _tokenize(self, scorer: LanguageScorer | ClassifierScorer) -> Spool[Any]:
        dataset = self.plan.dataset
        tokenized: Spool[Any] = Spool()
        with self._progress("Tokenising", len(dataset.rows)) as progress:
            for row in dataset.rows:
                with dataset.bad_rows.catching(row.index, row.place):
                    tokenized.append(scorer.tokenize(row))
                progress.update()
        dataset.bad_rows.check(len(tokenized), self.plan.options.skip_bad_rows)
        return tokenized

    def _score(
        self, scorer: LanguageScorer | ClassifierScorer, rows: Spool[Any], candidate_count: int
    ) -> Spool[RowResults]:
        steps = _STEPS_IN_A_WRITTEN_CHUNK if scorer.writes_in_full else _STEPS_IN_A_CHUNK
        most_tokens = steps * self.requests.core.driver.stepper.scheduler.max_batch_tokens // candidate_count
        results: Spool[RowResults] = Spool()
        with self._progress("Scoring", len(rows)) as progress:
            # This shows that a long chunk is under way.
            self.requests.on_delta = partial(progress.update, 0)
            for chunk in _chunks(rows, most_tokens):
                for each in scorer.score(chunk):
                    results.append(each)
                self.requests.forget_unshared(chunk[-1].row.place)
                progress.update(len(chunk))
        return results

    def _follow_the_runs(self, candidates: list[Candidate], rows: Spool[Any]) -> int:
        """Gives the batch size, on which a Trainer's eval_loss depends. By default a run's own."""
        runs = {run for candidate in candidates if (run := logged_loss(candidate.folder))}
        self.notes.extend(explain_differences(runs, self.plan, rows))
        size = self.plan.options.eval_batch_size
        if size is None:
            size = shared_batch_size(runs)
        if size and size < len(rows):
            self.notes.append(f"The loss is averaged over batches of {size}, as the Trainer's eval_loss is.")
        return size

    def _with_shown_answers(
        self, scorer: LanguageScorer, rows: Spool[Any], results: Spool[RowResults], subject: str, figures: list[str]
    ) -> Spool[RowResults]:
        """The rows that the report shows get the rest of their answers."""
        cut = set()
        for each in _worst(results, subject, figures):
            for name in (BASE, subject):
                if each.by_adapter[name].get("finish_reason") == MISMATCH:
                    cut.add((each.row, name))
        if not cut:
            return results
        wanted = [(row, name) for row in rows for name in (BASE, subject) if (row.row.index, name) in cut]
        answers = zip(wanted, scorer.write_out(wanted), strict=True)
        written = {(row.row.index, name): answer for (row, name), answer in answers}
        completed: Spool[RowResults] = Spool()
        for each in results:
            for name, found in each.by_adapter.items():
                if answer := written.get((each.row, name)):
                    found |= {"output": answer.output, "finish_reason": answer.finish_reason}
            completed.append(each)
        return completed

    def _progress(self, label: str, total: int) -> "tqdm[Any]":
        return tqdm(
            desc=label,
            total=total,
            unit="row",
            leave=False,
            delay=_SECONDS_BEFORE_PROGRESS,
            mininterval=1,
            miniters=0,
            smoothing=0,
            disable=not self.plan.options.progress,
        )


def _listed(names: list[str]) -> str:
    return clipped(", ".join(names), _LONGEST_LIST_IN_A_NOTE)


def _worst(results: Iterable[RowResults], subject: str, figures: list[str]) -> list[RowResults]:
    worse = worse_rows(results, subject, BASE, figures)
    return [row for _, row in heapq.nlargest(SHOWN_ROWS, worse, key=itemgetter(0))]


def _chunks(rows: Iterable[Any], most_tokens: int) -> Iterator[list[Any]]:
    """What a row shares with the one before it comes from the cache, and is not counted."""
    chunk = []
    tokens = 0
    previous: list[int] = []
    for row in rows:
        chunk.append(row)
        tokens += max(BLOCK_TOKENS, len(row.tokens) - common_prefix_length(previous, row.tokens))
        previous = row.tokens
        if tokens >= most_tokens:
            yield chunk
            chunk = []
            tokens = 0
    if chunk:
        yield chunk
