"""One step of the engine: schedule, run, commit. The driver lets one thread in at a time."""

import logging
from dataclasses import dataclass

from lorakit.engine.runner import Outcome, Runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.sequence import Sequence
from lorakit.request import FinishReason

_log = logging.getLogger("lorakit")


@dataclass
class Counters:
    steps: int = 0
    requests_finished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Stepper:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.counters = Counters()
        self._runner: Runner | None = runner

    def sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self) -> None:
        if self._runner is None:
            return
        spans = []
        try:
            spans = self.scheduler.schedule()
            outcomes = self._runner.run(spans) if spans else []
            for outcome in outcomes:
                self._commit(outcome)
        except Exception as error:  # out of memory, say: the engine goes on, and nobody is left waiting
            _log.exception("A step failed")
            for sequence in [span.sequence for span in spans] or self.sequences():
                self._finish(sequence, "error", f"The step that ran this request failed: {error!r}")
        self.counters.steps += 1

    def submit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)
        if self._runner is None:
            self.cancel(sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._finish(sequence, "cancelled")

    def clear_cache(self) -> None:
        self.scheduler.pool.forget()
        if self._runner and not self.scheduler.running:
            self._runner.cache.discard()

    def close(self) -> None:
        self.cancel(self.sequences())
        self._runner = None
        self.clear_cache()

    def _commit(self, outcome: Outcome) -> None:
        sequence = outcome.span.sequence
        if outcome.error:
            return self._finish(sequence, "error", outcome.error)
        self.scheduler.commit(outcome.span)
        sequence.prompt_logprobs += outcome.prompt_logprobs
        if outcome.choice is None:
            return None
        if sequence.max_tokens == 0:
            return self._finish(sequence, "length")
        self.counters.generated_tokens += 1
        if reason := sequence.append(outcome.choice):
            return self._finish(sequence, reason)
        if sequence.streaming:
            sequence.report()
        return None

    def _finish(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        if sequence.finished:
            return
        self.scheduler.remove(sequence)
        self.counters.requests_finished += 1
        if sequence.cached_tokens is not None:
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens
        sequence.finish(reason, error)
