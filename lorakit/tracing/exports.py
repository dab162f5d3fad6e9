"""A trace in the shapes that other tools take."""

from typing import Any

from lorakit.base.events import DecodeEvent, Event, PrefillEvent
from lorakit.tracing.redaction import values_of
from lorakit.tracing.request_history import RequestHistory, gather_histories
from lorakit.tracing.wording import adapter_label, short_id

_ENGINE_THREAD = 0


def row_of(event: Event) -> dict[str, Any]:
    return {"kind": event.kind, **values_of(event)}


def chrome_trace(events: list[Event], model: str) -> dict[str, Any]:
    """A thread for each request, one for the engine, and a counter for the pool. It holds no token ids."""
    stories = gather_histories(events)
    origin = min([story.start for story in stories] + [event.time for event in events], default=0.0)
    threads = {story.request_id: thread for thread, story in enumerate(stories, start=_ENGINE_THREAD + 1)}
    records = [_name("process_name", _ENGINE_THREAD, model), _name("thread_name", _ENGINE_THREAD, "engine")]
    for story in stories:
        records += _slices(story, threads[story.request_id], origin)
    counted_step = None
    for event in events:
        at = _microseconds(event.time - origin)
        if not isinstance(event, PrefillEvent | DecodeEvent):
            thread = _ENGINE_THREAD if event.kind == "evict" else threads.get(event.request_id or "", _ENGINE_THREAD)
            records.append(_record("i", event.kind, thread, _scalars(event), ts=at, s="t"))
        elif event.step != counted_step:
            counted_step = event.step
            blocks = {"in use": event.kv_blocks_in_use, "cached": event.kv_blocks_cached}
            records.append(_record("C", "K/V blocks", _ENGINE_THREAD, blocks, ts=at))
    return {"traceEvents": records, "displayTimeUnit": "ms"}


def _slices(story: RequestHistory, thread: int, origin: float) -> list[dict[str, Any]]:
    records = [_name("thread_name", thread, f"{short_id(story.request_id)} {adapter_label(story.adapter)}")]
    for stretch in story.stretches:
        # Both ends are rounded, since a viewer drops slices that overlap by a microsecond.
        start, stop = _microseconds(stretch.start - origin), _microseconds(stretch.stop - origin)
        records.append(_record("X", stretch.phase, thread, _scalars(stretch.event), ts=start, dur=stop - start))
    return records


def _name(what: str, thread: int, name: str) -> dict[str, Any]:
    return _record("M", what, thread, {"name": name})


def _record(phase: str, name: str, thread: int, arguments: dict[str, Any], **more: object) -> dict[str, Any]:
    return {"ph": phase, "name": name, "pid": 1, "tid": thread, "args": arguments, **more}


def _scalars(event: Event) -> dict[str, Any]:
    return {name: value for name, value in values_of(event).items() if not isinstance(value, tuple)}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
