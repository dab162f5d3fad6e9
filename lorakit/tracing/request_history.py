"""A trace's events, gathered by request."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lorakit.base.events import (
    AdmitEvent,
    DecodeEvent,
    Event,
    FinishEvent,
    ImageEvent,
    PreemptEvent,
    PrefillEvent,
)
from lorakit.display.records import PhaseInterval
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent

PHASES = ("queue", "adapter load", "image", "prefill", "decode", "preemption")
# An eviction carries a request's id too, but is not about that request's time.
_REQUEST_EVENTS = (AdmitEvent, PrefillEvent, DecodeEvent, ImageEvent, PreemptEvent, FinishEvent)


@dataclass(frozen=True, slots=True)
class Interval(PhaseInterval):
    """Time that a request spent in one of the PHASES, and the event that told of it."""

    event: Event


@dataclass(eq=False)
class RequestHistory:
    """What a trace holds of one request. Its beginning or its end may lie outside the trace."""

    request_id: str
    adapter: str | None
    start: float
    stop: float
    admit: AdmitEvent | None = None  # the first, not one after a preemption
    finish: FinishEvent | None = None
    preemptions: list[PreemptEvent] = field(default_factory=list)
    tiles: list[ImageEvent] = field(default_factory=list)
    intervals: list[Interval] = field(default_factory=list)
    _lost_tokens: int = 0  # the most that it had computed when it was preempted

    @property
    def seconds(self) -> float:
        return self.stop - self.start

    @property
    def prompt_tokens(self) -> int | None:
        if isinstance(self.admit, RedactedAdmitEvent):
            return self.admit.prompt_tokens
        if self.admit:
            return len(self.admit.prompt_token_ids)
        return self.finish.prompt_tokens if self.finish else None

    @property
    def cached_tokens(self) -> int | None:
        event = self.admit or self.finish
        return event.cached_tokens if event else None

    @property
    def generated_tokens(self) -> int | None:
        if isinstance(self.finish, RedactedFinishEvent):
            return self.finish.generated_tokens
        return len(self.finish.token_ids) if self.finish else None

    def seconds_in(self, phase: str) -> float:
        return sum(interval.seconds for interval in self.intervals if interval.phase == phase)

    def add(self, event: Event) -> None:
        self.stop = max(self.stop, event.time)
        match event:
            case AdmitEvent():
                self._add_admission(event)
            case PrefillEvent():
                phase = "preemption" if event.start < self._lost_tokens else "prefill"
                self._add_interval(phase, event.time, event.seconds, event)
            case DecodeEvent():
                self._add_interval("decode", event.time, event.seconds, event)
            case ImageEvent():
                self.tiles.append(event)
                if event.source == "encoded":
                    self._add_interval("image", event.time, event.seconds, event)
            case PreemptEvent():
                self.preemptions.append(event)
                self._lost_tokens = max(self._lost_tokens, event.tokens)
            case FinishEvent():
                self.finish = event
                self.start = min(self.start, event.time - event.total_seconds)

    def _add_admission(self, event: AdmitEvent) -> None:
        if not event.resumed:
            self.admit = event
        if event.adapter_load_seconds:
            queued_at = event.time - event.queue_seconds
            self._add_interval("adapter load", queued_at, event.adapter_load_seconds, event)
        phase = "preemption" if event.resumed else "queue"
        self._add_interval(phase, event.time, event.queue_seconds, event)

    def _add_interval(self, phase: str, stop: float, seconds: float, event: Event) -> None:
        start = stop - seconds
        # A request is admitted during a step, so the step's first moments are queue time already.
        if self.intervals:
            start = max(start, self.intervals[-1].stop)
            start = min(start, stop)
        self.intervals.append(Interval(phase, start, stop - start, event))
        self.start = min(self.start, start)


def phases_to_show(histories: list[RequestHistory]) -> list[str]:
    """A text model's trace says nothing of images."""
    has_images = any(history.tiles for history in histories)
    return [phase for phase in PHASES if has_images or phase != "image"]


def gather_histories(events: Iterable[Event]) -> list[RequestHistory]:
    """In the order of their first events."""
    histories: dict[str, RequestHistory] = {}
    for event in events:
        request_id = event.request_id
        if not (request_id and isinstance(event, _REQUEST_EVENTS)):
            continue
        if request_id not in histories:
            histories[request_id] = RequestHistory(
                request_id,
                event.adapter,
                event.time,
                event.time,
            )
        histories[request_id].add(event)
    return list(histories.values())
