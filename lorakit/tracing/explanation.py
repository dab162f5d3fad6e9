"""One request in plain words: where its time went, and what the prefix cache did for it."""

from collections import Counter
from itertools import takewhile

from lorakit.base.events import DecodeEvent, DraftEvent, Event, EvictEvent, PreemptEvent, PrefillEvent
from lorakit.tracing.header import Header
from lorakit.tracing.misses import Miss
from lorakit.tracing.request_history import RequestHistory, phases_of
from lorakit.tracing.vocabulary import Vocabulary
from lorakit.tracing.wording import adapter_phrase, counted, duration, short_id

_MOST_PREEMPTIONS_NAMED = 3
_TILE_SOURCES = {"encoded": "encoded", "image_cache": "from the image cache", "prefix_cache": "within the prefix hit"}


def explain(story: RequestHistory, events: list[Event], header: Header, vocabulary: Vocabulary, dropped: int) -> str:
    before = list(takewhile(lambda event: event is not story.admit, events))
    drafts = [event for event in events if isinstance(event, DraftEvent) and event.request_id == story.request_id]
    lines = [*_outcome(story), "", "Where the time went:", *_time_table(story, before, drafts), ""]
    if drafts:
        lines.append(f"Speculation ({drafts[0].drafter}): {acceptance(drafts)}, in {counted(len(drafts), 'step')}.")
    if story.tiles:
        lines += _images(story, events)
    if story.cached_tokens is not None and story.prompt_tokens is not None:
        lines.append(f"Prefix cache: {story.cached_tokens:,} of {counted(story.prompt_tokens, 'prompt token')} reused.")
    if story.admit:
        lines += Miss(story.admit, before, header, vocabulary, dropped).explain()
    elif story.stretches or dropped or _ran(story):
        cause = "The trace has dropped its oldest events" if dropped else "The trace began too late"
        lines.append(f"{cause} and lacks this request's admission, so it cannot tell why, or time what came before.")
    else:
        lines.append("The trace holds no work for it: it ended in the queue, or ran only before the trace began.")
    return "\n".join(lines)


def acceptance(drafts: list[DraftEvent]) -> str:
    accepted, proposed = sum(draft.accepted for draft in drafts), sum(draft.proposed for draft in drafts)
    return f"{accepted:,} of {counted(proposed, 'drafted token')} accepted"


def _images(story: RequestHistory, events: list[Event]) -> list[str]:
    sources: Counter[str] = Counter(tile.source for tile in story.tiles if tile.image is not None)
    parts = [f"{counted(sources[source], 'tile')} {said}" for source, said in _TILE_SOURCES.items() if sources[source]]
    parts += [
        f"the keys and values for cross-attention {_TILE_SOURCES[tile.source]}"
        for tile in story.tiles
        if tile.image is None
    ]
    lines = [f"Images: {', '.join(parts)}."]
    encoded = {tile.key: tile.time for tile in story.tiles if tile.source == "encoded"}
    for event in reversed(events):
        if isinstance(event, EvictEvent) and event.time <= encoded.get(event.image_key or "", 0):
            had = f"Request {short_id(event.owner_request_id)} had encoded some of that"
            if event.reason == "cleared":
                return [*lines, f"{had}, but the cache was cleared at step {event.step}."]
            return [
                *lines,
                f"{had}, but it was evicted at step {event.step}. A larger image_cache_memory would keep more.",
            ]
    return lines


def _ran(story: RequestHistory) -> bool:
    return bool(story.generated_tokens or story.cached_tokens)


def _outcome(story: RequestHistory) -> list[str]:
    subject = f"Request {short_id(story.request_id)} on {adapter_phrase(story.adapter)}"
    if (finish := story.finish) is None:
        return [f"{subject} had not finished after {duration(story.seconds)}, where its events end."]
    first = "" if finish.first_token_seconds is None else f", the first after {duration(finish.first_token_seconds)}"
    tokens = counted(story.generated_tokens or 0, "new token")
    outcome = f"{subject} took {duration(story.seconds)} for {tokens}{first}. It ended with {finish.finish_reason!r}."
    return [outcome, finish.error] if finish.error else [outcome]


def _time_table(story: RequestHistory, before: list[Event], drafts: list[DraftEvent]) -> list[str]:
    details = {
        "adapter load": _reload(story, before),
        "prefill": _steps(story, "prefill"),
        "decode": _steps(story, "decode", sum(draft.accepted for draft in drafts)),
        "preemption": _preemptions(story),
    }
    rows = [(phase, story.seconds_in(phase), details.get(phase, "")) for phase in phases_of([story])]
    other = max(0.0, story.seconds - sum(seconds for _, seconds, _ in rows))
    outside = "between its steps: hooks, a paused stream, steps for others" if story.admit else "not in the trace"
    return [
        f"  {phase:<13}{duration(seconds):>9} {seconds / (story.seconds or 1):>4.0%}  {detail}".rstrip()
        for phase, seconds, detail in [*rows, ("other", other, outside)]
    ]


def _spans(story: RequestHistory, phase: str) -> list[PrefillEvent | DecodeEvent]:
    events = (stretch.event for stretch in story.stretches if stretch.phase == phase)
    return [event for event in events if isinstance(event, PrefillEvent | DecodeEvent)]


def _tokens_in(spans: list[PrefillEvent | DecodeEvent], guessed: int = 0) -> str:
    return counted(
        guessed + sum(span.computed_tokens if isinstance(span, PrefillEvent) else 1 for span in spans), "token"
    )


def _steps(story: RequestHistory, phase: str, guessed: int = 0) -> str:
    if not (spans := _spans(story, phase)):
        return ""
    neighbours = max(span.batch_requests for span in spans) - 1
    shared = f", shared with up to {counted(neighbours, 'other request')}" if neighbours else ""
    return f"{_tokens_in(spans, guessed)} in {counted(len(spans), 'step')}{shared}"


def _preemptions(story: RequestHistory) -> str:
    if not story.preemptions:
        return ""
    named = [f"at step {event.step} for {_needy(event)}" for event in story.preemptions[:_MOST_PREEMPTIONS_NAMED]]
    if more := len(story.preemptions) - len(named):
        named.append(f"and {more} more")
    return f"preempted {', '.join(named)}; it waited, then computed {_tokens_in(_spans(story, 'preemption'))} to resume"


def _needy(event: PreemptEvent) -> str:
    is_itself = event.for_request_id == event.request_id
    return "want of a block" if is_itself else f"request {short_id(event.for_request_id)}"


def _reload(story: RequestHistory, before: list[Event]) -> str:
    """Names an eviction of the request's adapter, unless another request has used the adapter since."""
    for event in reversed(before if story.admit and story.adapter else []):
        if event.adapter != story.adapter:
            continue
        if isinstance(event, EvictEvent) and event.cache == "adapter":
            needy = f" for request {short_id(event.request_id)}" if event.request_id else ""
            return f"the adapter was evicted at step {event.step}{needy}"
        if event.kind == "admit":
            break
    return ""
