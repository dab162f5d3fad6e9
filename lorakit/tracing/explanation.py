"""One request in plain words: where its time went, and what the prefix cache did for it."""

from collections import Counter
from itertools import takewhile

from lorakit.base.events import (
    DecodeEvent,
    DraftEvent,
    Event,
    EvictEvent,
    PreemptEvent,
    PrefillEvent,
)
from lorakit.display.wording import adapter_phrase, counted, duration, short_id
from lorakit.tracing.header import Header
from lorakit.tracing.misses import CacheMiss
from lorakit.tracing.request_history import RequestHistory, phases_to_show
from lorakit.tracing.vocabulary import Vocabulary

_MOST_PREEMPTIONS_NAMED = 3
_TILE_SOURCES = {
    "encoded": "encoded",
    "image_cache": "from the image cache",
    "prefix_cache": "within the prefix hit",
}


def explain(
    history: RequestHistory,
    events: list[Event],
    header: Header,
    vocabulary: Vocabulary,
    dropped: int,
) -> str:
    """`dropped` counts the events from before `events` that the trace no longer has."""
    earlier_events = list(takewhile(lambda event: event is not history.admit, events))
    own_events = [event for event in events if event.request_id == history.request_id]
    drafts = [event for event in own_events if isinstance(event, DraftEvent)]

    lines = [*_outcome(history), "", "Where the time went:"]
    lines += [*_time_table(history, earlier_events, drafts), ""]
    if drafts:
        steps = counted(len(drafts), "step")
        acceptance = describe_acceptance(drafts)
        lines.append(f"Speculation ({drafts[0].drafter}): {acceptance}, in {steps}.")
    if history.tiles:
        lines += [_tile_sources(history), *_tile_eviction(history, events)]
    if history.cached_tokens is not None and history.prompt_tokens is not None:
        prompt_tokens = counted(history.prompt_tokens, "prompt token")
        lines.append(f"Prefix cache: {history.cached_tokens:,} of {prompt_tokens} reused.")
    if history.admit:
        lines += CacheMiss(history.admit, earlier_events, header, vocabulary, dropped).explain()
    else:
        lines.append(_missing_admission(history, dropped))
    return "\n".join(lines)


def describe_acceptance(drafts: list[DraftEvent]) -> str:
    accepted = sum(draft.accepted for draft in drafts)
    proposed = sum(draft.proposed for draft in drafts)
    return f"{accepted:,} of {counted(proposed, 'drafted token')} accepted"


def _outcome(history: RequestHistory) -> list[str]:
    subject = f"Request {short_id(history.request_id)} on {adapter_phrase(history.adapter)}"
    seconds = duration(history.seconds)
    finish = history.finish
    if finish is None:
        return [f"{subject} had not finished after {seconds}, where its events end."]
    work = f"for {counted(history.generated_tokens or 0, 'new token')}"
    if history.admit and history.admit.task != "generate":
        work = f"to {history.admit.task} {counted(history.prompt_tokens or 0, 'token')}"
    if finish.first_token_seconds is not None:
        work += f", the first after {duration(finish.first_token_seconds)}"
    outcome = f"{subject} took {seconds} {work}. It ended with {finish.finish_reason!r}."
    return [outcome, finish.error] if finish.error else [outcome]


def _missing_admission(history: RequestHistory, dropped: int) -> str:
    has_run = history.intervals or history.generated_tokens or history.cached_tokens
    if not (dropped or has_run):
        cause = "it ended in the queue, or ran only before the trace began"
        return f"The trace holds no work for it: {cause}."
    cause = "The trace has dropped its oldest events" if dropped else "The trace began too late"
    consequence = "it cannot tell why, or time what came before"
    return f"{cause} and lacks this request's admission, so {consequence}."


def _time_table(
    history: RequestHistory,
    earlier_events: list[Event],
    drafts: list[DraftEvent],
) -> list[str]:
    accepted_drafts = sum(draft.accepted for draft in drafts)
    details = {
        "adapter load": _adapter_eviction(history, earlier_events),
        "prefill": _steps(history, "prefill"),
        "decode": _steps(history, "decode", accepted_drafts),
        "preemption": _preemptions(history),
        "other": "not in the trace",
    }
    if history.admit:
        details["other"] = "between its steps: hooks, a paused stream, steps for others"

    times = {phase: history.seconds_in(phase) for phase in phases_to_show([history])}
    times["other"] = max(0.0, history.seconds - sum(times.values()))
    lines = []
    for phase, seconds in times.items():
        share = seconds / (history.seconds or 1)
        line = f"  {phase:<13}{duration(seconds):>9} {share:>4.0%}  {details.get(phase, '')}"
        lines.append(line.rstrip())
    return lines


def _span_events(history: RequestHistory, phase: str) -> list[PrefillEvent | DecodeEvent]:
    events = [interval.event for interval in history.intervals if interval.phase == phase]
    return [event for event in events if isinstance(event, PrefillEvent | DecodeEvent)]


def _count_tokens(spans: list[PrefillEvent | DecodeEvent]) -> int:
    return sum(span.computed_tokens if isinstance(span, PrefillEvent) else 1 for span in spans)


def _steps(history: RequestHistory, phase: str, accepted_drafts: int = 0) -> str:
    spans = _span_events(history, phase)
    if not spans:
        return ""
    tokens = counted(_count_tokens(spans) + accepted_drafts, "token")
    text = f"{tokens} in {counted(len(spans), 'step')}"
    neighbours = max(span.batch_requests for span in spans) - 1
    if neighbours:
        text += f", shared with up to {counted(neighbours, 'other request')}"
    return text


def _preemptions(history: RequestHistory) -> str:
    if not history.preemptions:
        return ""
    named = [_preemption(event) for event in history.preemptions[:_MOST_PREEMPTIONS_NAMED]]
    unnamed = len(history.preemptions) - len(named)
    if unnamed:
        named.append(f"and {unnamed} more")
    recomputed = counted(_count_tokens(_span_events(history, "preemption")), "token")
    return f"preempted {', '.join(named)}; it waited, then computed {recomputed} to resume"


def _preemption(event: PreemptEvent) -> str:
    if event.for_request_id == event.request_id:
        return f"at step {event.step} for want of a block"
    return f"at step {event.step} for request {short_id(event.for_request_id)}"


def _adapter_eviction(history: RequestHistory, earlier_events: list[Event]) -> str:
    """Names an eviction of the request's adapter, unless another request has used it since."""
    if not (history.admit and history.adapter):
        return ""
    for event in reversed(earlier_events):
        if event.adapter != history.adapter:
            continue
        if event.kind == "admit":
            break
        if isinstance(event, EvictEvent) and event.cache == "adapter":
            text = f"the adapter was evicted at step {event.step}"
            if event.request_id:
                text += f" for request {short_id(event.request_id)}"
            return text
    return ""


def _tile_sources(history: RequestHistory) -> str:
    counts: Counter[str] = Counter(tile.source for tile in history.tiles if tile.image is not None)
    parts = []
    for source, phrase in _TILE_SOURCES.items():
        if counts[source]:
            parts.append(f"{counted(counts[source], 'tile')} {phrase}")
    for tile in history.tiles:
        if tile.image is None:
            parts.append(f"the keys and values for cross-attention {_TILE_SOURCES[tile.source]}")
    return f"Images: {', '.join(parts)}."


def _tile_eviction(history: RequestHistory, events: list[Event]) -> list[str]:
    """A line on the latest eviction of a tile that the request then had to encode again, if any."""
    encoded_at = {tile.key: tile.time for tile in history.tiles if tile.source == "encoded"}
    for event in reversed(events):
        if not isinstance(event, EvictEvent) or event.image_key is None:
            continue
        if event.image_key not in encoded_at or event.time > encoded_at[event.image_key]:
            continue
        opening = f"Request {short_id(event.owner_request_id)} had encoded some of that"
        if event.reason == "cleared":
            return [f"{opening}, but the cache was cleared at step {event.step}."]
        cure = "A larger image_cache_memory would keep more."
        return [f"{opening}, but it was evicted at step {event.step}. {cure}"]
    return []
