"""Sums a trace up, as a record that `display` can draw."""

from collections import Counter, defaultdict
from statistics import median

from lorakit.base.events import DecodeEvent, DraftEvent, Event, EvictEvent, PrefillEvent
from lorakit.display.records import (
    Activity,
    CacheSample,
    RequestActivity,
    TraceSummary,
)
from lorakit.display.wording import adapter_label, counted, duration
from lorakit.tracing.explanation import describe_acceptance
from lorakit.tracing.request_history import RequestHistory, phases_to_show

_MOST_ADAPTERS = 8


def summarize(
    model: str,
    events: list[Event],
    histories: list[RequestHistory],
    notes: list[str],
) -> TraceSummary:
    totals = []
    if histories:
        totals = [_counts(events, histories), _times(histories), *_speculation(events)]
    activity = Activity(
        requests=[_request_activity(history) for history in histories],
        cache_samples=_cache_samples(events),
        eviction_times=[event.time for event in events if isinstance(event, EvictEvent)],
    )
    heading = f"{model}: {counted(len(histories), 'request')}, {counted(len(events), 'event')}"
    return TraceSummary(model=model, heading=heading, totals=totals, activity=activity, notes=notes)


def _counts(events: list[Event], histories: list[RequestHistory]) -> str:
    kinds = Counter(event.kind for event in events)
    endings = Counter(history.finish.finish_reason for history in histories if history.finish)
    prompt_tokens = sum(history.prompt_tokens or 0 for history in histories)
    cached_tokens = sum(history.cached_tokens or 0 for history in histories)
    new_tokens = sum(history.generated_tokens or 0 for history in histories)
    counts = [
        f"{cached_tokens:,} of {counted(prompt_tokens, 'prompt token')} cached",
        counted(new_tokens, "new token"),
        counted(kinds["preempt"], "preemption"),
        counted(kinds["evict"], "eviction"),
    ]
    if endings["cancelled"]:
        counts.append(f"{endings['cancelled']:,} cancelled")
    if endings["error"]:
        counts.append(counted(endings["error"], "error"))
    return " · ".join(counts)


def _times(histories: list[RequestHistory]) -> str:
    total = sum(history.seconds for history in histories) or 1
    shares = []
    for phase in phases_to_show(histories):
        seconds = sum(history.seconds_in(phase) for history in histories)
        shares.append(f"{phase} {seconds / total:.0%}")
    line = f"Time in {', '.join(shares)}"

    finishes = [history.finish for history in histories if history.finish]
    first_tokens = [each.first_token_seconds for each in finishes if each.first_token_seconds]
    if first_tokens:
        line += f" · median first token {duration(median(first_tokens))}"
    return line


def _speculation(events: list[Event]) -> list[str]:
    """One line, or none if nothing was drafted."""
    drafts: dict[str | None, list[DraftEvent]] = defaultdict(list)
    for event in events:
        if isinstance(event, DraftEvent):
            drafts[event.adapter].append(event)
    if not drafts:
        return []
    busiest = sorted(drafts, key=lambda adapter: -len(drafts[adapter]))[:_MOST_ADAPTERS]
    rates = [f"{adapter_label(name)} {describe_acceptance(drafts[name])}" for name in busiest]
    return [f"Speculation: {' · '.join(rates)}"]


def _request_activity(history: RequestHistory) -> RequestActivity:
    admit = history.admit
    return RequestActivity(
        request_id=history.request_id,
        adapter=adapter_label(history.adapter),
        start=history.start,
        stop=history.stop,
        is_finished=history.finish is not None,
        prompt_tokens=history.prompt_tokens,
        cached_tokens=history.cached_tokens,
        intervals=history.intervals,
        hit_time=admit.time if admit and admit.cached_tokens else None,
        preemption_times=[event.time for event in history.preemptions],
    )


def _cache_samples(events: list[Event]) -> list[CacheSample]:
    # Every span of a step carries the same figures, so one event of each step will do.
    steps = {event.step: event for event in events if isinstance(event, PrefillEvent | DecodeEvent)}
    return [
        CacheSample(
            start=event.time - event.seconds,
            in_use=event.kv_blocks_in_use,
            cached=event.kv_blocks_cached,
            total=event.kv_blocks_total,
        )
        for event in steps.values()
    ]
