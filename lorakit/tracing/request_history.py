"""A trace's events, gathered by request."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lorakit.base.events import AdmitEvent, DecodeEvent, Event, FinishEvent, ImageEvent, PreemptEvent, PrefillEvent
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent

PHASES = ("queue", "adapter load", "image", "prefill", "decode", "preemption")


@dataclass(frozen=True, slots=True)
class Stretch:
    """Time that a request spent in one of the PHASES, and the event that told of it."""

    phase: str
    start: float
    seconds: float
    event: Event

    @property
    def stop(self) -> float:
        return self.start + self.seconds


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
    stretches: list[Stretch] = field(default_factory=list)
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
        known = self.admit or self.finish
        return known.cached_tokens if known else None

    @property
    def generated_tokens(self) -> int | None:
        if isinstance(self.finish, RedactedFinishEvent):
            return self.finish.generated_tokens
        return len(self.finish.token_ids) if self.finish else None

    def seconds_in(self, phase: str) -> float:
        return sum(stretch.seconds for stretch in self.stretches if stretch.phase == phase)

    def add(self, event: Event) -> None:
        self.stop = max(self.stop, event.time)
        match event:
            case AdmitEvent():
                self._admitted(event)
            case PrefillEvent():
                phase = "preemption" if event.start < self._lost_tokens else "prefill"
                self._spent(phase, event.time, event.seconds, event)
            case DecodeEvent():
                self._spent("decode", event.time, event.seconds, event)
            case ImageEvent():
                self.tiles.append(event)
                if event.source == "encoded":
                    self._spent("image", event.time, event.seconds, event)
            case PreemptEvent():
                self.preemptions.append(event)
                self._lost_tokens = max(self._lost_tokens, event.tokens)
            case FinishEvent():
                self.finish = event
                self.start = min(self.start, event.time - event.total_seconds)

    def _admitted(self, event: AdmitEvent) -> None:
        if not event.resumed:
            self.admit = event
        if event.adapter_load_seconds:
            self._spent("adapter load", event.time - event.queue_seconds, event.adapter_load_seconds, event)
        self._spent("preemption" if event.resumed else "queue", event.time, event.queue_seconds, event)

    def _spent(self, phase: str, stop: float, seconds: float, event: Event) -> None:
        start = stop - seconds
        # A request is admitted during a step, whose first moments it has already spent in the queue.
        if self.stretches:
            start = min(max(start, self.stretches[-1].stop), stop)
        self.stretches.append(Stretch(phase, start, stop - start, event))
        self.start = min(self.start, start)


def phases_of(stories: list[RequestHistory]) -> list[str]:
    """Those worth a line: a text model's trace says nothing of images."""
    return [phase for phase in PHASES if phase != "image" or any(story.tiles for story in stories)]


def gather_histories(events: Iterable[Event]) -> list[RequestHistory]:
    """In the order of their first events."""
    stories: dict[str, RequestHistory] = {}
    for event in events:
        about_request = isinstance(
            event, AdmitEvent | PrefillEvent | DecodeEvent | ImageEvent | PreemptEvent | FinishEvent
        )
        if about_request and (request_id := event.request_id):
            if request_id not in stories:
                stories[request_id] = RequestHistory(request_id, event.adapter, event.time, event.time)
            stories[request_id].add(event)
    return list(stories.values())
