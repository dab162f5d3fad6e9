"""One step of the engine: schedule, draft, run, commit, emit. The driver lets one thread in at a time."""

import threading
import time
from collections import deque
from dataclasses import dataclass

from lorakit.base.errors import log
from lorakit.base.events import FinishReason
from lorakit.engine.loop.interrupts import interrupts_allowed
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.runner import Outcome, Runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.sequence import Sequence, Span
from lorakit.engine.speculation.speculator import Speculator
from lorakit.results import Delta

# How long a step with nothing to compute waits for an adapter, before it looks for new requests.
_IDLE_SECONDS = 0.002


@dataclass
class Counters:
    requests_finished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Stepper:
    def __init__(self, scheduler: Scheduler, runner: Runner, speculator: Speculator | None, reporter: Reporter) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.counters = Counters()
        self._runner: Runner | None = runner
        self.hooks = reporter.hooks
        self._reporter = reporter
        self._outbox: deque[tuple[Sequence, Delta]] = deque()

    def sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self) -> None:
        if self._runner is None:
            return None
        spans, started = [], time.perf_counter()
        try:
            spans = self.scheduler.schedule()
            self._fail_unreadable_adapters()
            if self.scheduler.images.jobs:
                spans = self._encode_images(spans)  # which may be all that the step does
            elif not spans:
                return self.scheduler.adapters.wait_for_loads(_IDLE_SECONDS)
            spans = self.speculator.extend(spans) if self.speculator and spans else spans
            outcomes = self._run(self._runner, spans) if spans else []
            self._reporter.computed(spans, time.perf_counter() - started, self.scheduler.pool)
            for outcome in outcomes:
                self._commit(outcome)
        except Exception as error:
            self._fail_step(spans, error)
        self.hooks.step += 1
        return None

    def has_output(self, with_events: bool) -> bool:
        return bool(self._outbox or (with_events and self.hooks.pending))

    def emit(self, with_events: bool) -> None:
        """Events go before text, so that a call's events are all out when it returns."""
        if with_events and self.hooks.pending:
            with interrupts_allowed():
                self.hooks.dispatch()
        while self._outbox:
            sequence, delta = self._outbox.popleft()
            sequence.deliver(delta)

    def submit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)
        if self._runner is None:
            self.cancel(sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._finish(sequence, "cancelled")

    def clear_cache(self) -> None:
        self._reporter.evicted(self.scheduler.pool.forget(), "cleared", None)
        self.scheduler.images.clear()
        if self._runner and not self.scheduler.running:
            self._runner.cache.discard()
        if self.speculator:
            self.speculator.drafter.clear_cache()

    def close(self) -> None:
        self.cancel(self.sequences())
        self._runner = self.speculator = None
        self.scheduler.pool.forget()
        self.scheduler.images.close()

    def _fail_step(self, spans: list[Span], error: Exception) -> None:
        """Out of memory, say. The engine goes on, and nobody is left waiting."""
        log.exception("A step failed")
        for sequence in [span.sequence for span in spans] or self.sequences():
            self._finish(sequence, "error", f"The step that ran this request failed: {error!r}")
        # Kernels raise those two. Anything else may be a signal handler's timeout, which its program awaits.
        if not isinstance(error, MemoryError | RuntimeError) and threading.current_thread() is threading.main_thread():
            raise error

    def _fail_unreadable_adapters(self) -> None:
        for sequence in self.scheduler.awaiting_adapter:
            if sequence.lease and (error := sequence.lease.error):
                self._finish(sequence, "error", error)

    def _encode_images(self, spans: list[Span]) -> list[Span]:
        """Gives the spans that can still run."""
        self.scheduler.images.encode()
        for sequence in list(self.scheduler.running):
            if error := self.scheduler.images.failure(sequence):
                self._finish(sequence, "error", error)
        return [span for span in spans if not span.sequence.finished]

    def _run(self, runner: Runner, spans: list[Span]) -> list[Outcome]:
        started = time.perf_counter()
        outcomes = runner.run(spans)
        if self.speculator:
            self.speculator.observe_step(spans, time.perf_counter() - started)
        return outcomes

    def _commit(self, outcome: Outcome) -> None:
        span, sequence = outcome.span, outcome.span.sequence
        if outcome.error and span.drafts:  # a wrong guess may be to blame, so the next step tries without
            sequence.takes_drafts = False
            return self.scheduler.paging.commit(sequence, span.start)
        if outcome.error:
            return self._finish(sequence, "error", str(outcome.error))
        sequence.add_prompt_scores(outcome.prompt_scores)
        before = sequence.generated
        reason = self._append(outcome)
        self.counters.generated_tokens += sequence.generated - before
        # Only tokens that were kept count as computed, so no block of rejected drafts is ever published.
        self.scheduler.paging.commit(sequence, span.start + sequence.generated - before if span.drafts else span.stop)
        self.scheduler.images.advance(sequence)
        if reason:
            self._finish(sequence, reason)
        elif outcome.choices and sequence.streaming:
            self._outbox.append((sequence, sequence.take_delta()))
        return None

    def _append(self, outcome: Outcome) -> FinishReason | None:
        """An end token, a stop string or the limit cuts a run of accepted drafts where it falls."""
        span, sequence = outcome.span, outcome.span.sequence
        if outcome.choices and sequence.max_tokens == 0:
            return "length"
        reason, drafted_before = None, len(sequence.drafted)
        for depth, choice in enumerate(outcome.choices):
            if span.drafts[depth : depth + 1] == (choice.token,):
                sequence.drafted.append(sequence.generated)
            if reason := sequence.append(choice):
                break
        if span.drafts and self.speculator:
            self.speculator.observe_verdict(span, len(sequence.drafted) - drafted_before)
        return reason

    def _finish(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        if sequence.finished:
            return
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.release(sequence)
        self.counters.requests_finished += 1
        if sequence.cached_tokens is not None:
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens
        completion = sequence.finish(reason, error)
        self._reporter.finished(sequence, completion)
        self._outbox.append((sequence, sequence.take_delta(completion)))
