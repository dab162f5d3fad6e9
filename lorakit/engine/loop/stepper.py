"""One step of the engine: schedule, draft, run, commit, deliver.

Nothing here is thread-safe. The driver lets one thread in at a time.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass

from lorakit.base.errors import Detail, LorakitError, log
from lorakit.base.events import FinishReason
from lorakit.engine.loop.interrupts import interrupts_allowed
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.runner import Outcome, Runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.sequence import Sequence, Span
from lorakit.engine.speculation.speculator import Speculator
from lorakit.engine.tasks.task import Task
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
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        speculator: Speculator | None,
        reporter: Reporter,
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.hooks = reporter.hooks
        self.counters = Counters()
        self._cache_manager = scheduler.cache_manager
        self._runner: Runner | None = runner  # None once closed, since it holds the weights
        self._reporter = reporter
        self._outbox: deque[tuple[Sequence, Delta]] = deque()

    def sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self) -> None:
        if self._runner is None:
            return
        started = time.perf_counter()
        spans = []
        try:
            spans = self.scheduler.schedule()
            self._fail_unreadable_adapters()
            if self.scheduler.image_encoder.jobs:
                spans = self._encode_images(spans)  # which may be all that this step does
            elif not spans:
                self.scheduler.adapter_memory.wait_for_loads(_IDLE_SECONDS)
                return
            if spans:
                self._compute(self._runner, spans, started)
        except Exception as error:
            self._fail_step(spans, error)
        self.hooks.step += 1

    def has_output(self, with_events: bool) -> bool:
        return bool(self._outbox or (with_events and self.hooks.pending))

    def deliver_output(self, with_events: bool) -> None:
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
        self._cache_manager.clear()
        self.scheduler.image_encoder.clear()
        if self._runner and not self.scheduler.running:
            self._runner.cache.discard()
        if self.speculator:
            self.speculator.drafter.clear_cache()

    def forget_blocks(self, keys: set[bytes]) -> None:
        self._cache_manager.forget(keys)

    def close(self) -> None:
        self.cancel(self.sequences())
        self._runner = None
        self.speculator = None
        self._cache_manager.close()
        self.scheduler.image_encoder.close()

    def _fail_unreadable_adapters(self) -> None:
        for sequence in self.scheduler.awaiting_adapter:
            error = sequence.lease.error if sequence.lease else None
            if error:
                self._finish(sequence, "error", error)

    def _encode_images(self, spans: list[Span]) -> list[Span]:
        """Returns the spans that can still run."""
        self.scheduler.image_encoder.encode()
        for sequence in list(self.scheduler.running):
            error = self.scheduler.image_encoder.failure(sequence)
            if error:
                self._finish(sequence, "error", error)
        return [span for span in spans if not span.sequence.finished]

    def _compute(self, runner: Runner, spans: list[Span], step_started: float) -> None:
        if self.speculator:
            spans = self.speculator.add_drafts(spans)
        spans = self._cache_manager.assign_state(spans)
        run_started = time.perf_counter()
        outcomes = runner.run(spans)
        now = time.perf_counter()
        if self.speculator:
            self.speculator.observe_step(spans, now - run_started)
        if self._reporter.wants_spans:
            self._reporter.computed(spans, now - step_started, self._cache_manager.usage())
        for outcome in outcomes:
            if outcome.error:
                self._fail_span(outcome.span, outcome.error)
            else:
                self._commit(outcome)

    def _commit(self, outcome: Outcome) -> None:
        span = outcome.span
        sequence = span.sequence
        if outcome.prompt_scores:
            sequence.add_prompt_scores(outcome.prompt_scores)
        length_before = len(sequence.tokens)
        finish_reason = self._append_tokens(outcome)
        new_tokens = len(sequence.tokens) - length_before
        self.counters.generated_tokens += new_tokens

        # Only drafts that were kept count as computed, so no rejected one is ever published.
        computed = span.start + new_tokens if span.drafts else span.stop
        self._cache_manager.commit(sequence, computed)
        if sequence.images:
            self.scheduler.image_encoder.advance(sequence)

        if sequence.task:
            self._advance_task(sequence.task, outcome)
        elif finish_reason:
            self._finish(sequence, finish_reason)
        elif new_tokens and sequence.streaming:
            self._outbox.append((sequence, sequence.take_delta()))

    def _advance_task(self, task: Task, outcome: Outcome) -> None:
        if outcome.hidden is not None:
            task.consume(outcome.hidden)
        if not task.positions:  # any padding after its last position is of no use to it
            self._finish(outcome.span.sequence, "stop")

    def _append_tokens(self, outcome: Outcome) -> FinishReason | None:
        """An end token, a stop string or the limit cuts a run of accepted drafts where it falls."""
        drafts = outcome.span.drafts
        sequence = outcome.span.sequence
        if outcome.choices and sequence.max_tokens == 0:
            return "length"
        finish_reason = None
        accepted = 0
        for index, choice in enumerate(outcome.choices):
            if index < len(drafts) and drafts[index] == choice.token:
                sequence.drafted.append(sequence.generated)
                accepted += 1
            finish_reason = sequence.append(choice)
            if finish_reason:
                break
        if drafts and self.speculator:
            self.speculator.observe_acceptance(outcome.span, accepted)
        return finish_reason

    def _fail_span(self, span: Span, error: LorakitError) -> None:
        if span.drafts:  # a wrong guess may be to blame, so the next step tries without
            span.sequence.takes_drafts = False
            self._cache_manager.commit(span.sequence, span.start)
        else:
            self._finish(span.sequence, "error", error)

    def _fail_step(self, spans: list[Span], error: Exception) -> None:
        """Out of memory, for example. The engine goes on, and nobody is left waiting."""
        log.exception("A step failed")
        cause = Detail(repr(error), public=f"{type(error).__name__}. The server's log says why.")
        failure = LorakitError("The step that ran this request failed: ", cause)
        affected = [span.sequence for span in spans] or self.sequences()
        for sequence in affected:
            self._finish(sequence, "error", failure)
        # Anything that a kernel does not raise may be a signal handler's, such as a timeout.
        # Handlers run on the main thread, where the program is waiting for that exception.
        is_from_kernel = isinstance(error, MemoryError | RuntimeError)
        if not is_from_kernel and threading.current_thread() is threading.main_thread():
            raise error

    def _finish(
        self,
        sequence: Sequence,
        reason: FinishReason,
        error: LorakitError | None = None,
    ) -> None:
        if sequence.finished:
            return
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.release(sequence)
        self.counters.requests_finished += 1
        if sequence.cached_tokens is not None:  # it was admitted
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens
        completion = sequence.finish(reason, error)
        self._reporter.finished(sequence, completion)
        self._outbox.append((sequence, sequence.take_delta(completion)))
