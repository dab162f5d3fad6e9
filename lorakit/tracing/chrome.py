"""A trace in Chrome's trace event format, which Perfetto opens."""

from collections.abc import Iterator
from typing import Any

from lorakit.base.events import DecodeEvent, Event, EvictEvent, PrefillEvent, stored_fields
from lorakit.display.wording import adapter_label, short_id
from lorakit.tracing.request_history import RequestHistory, gather_histories

_ENGINE_THREAD = 0
# The format's types of record.
_METADATA = "M"
_SLICE = "X"
_INSTANT = "i"
_COUNTER = "C"


def chrome_trace(events: list[Event], model: str) -> dict[str, Any]:
    """A thread for each request, one for the engine, and a counter for each cache. No token ids."""
    histories = gather_histories(events)
    times = [history.start for history in histories] + [event.time for event in events]
    origin = min(times, default=0.0)

    records = [
        _record(_METADATA, "process_name", _ENGINE_THREAD, {"name": model}),
        _record(_METADATA, "thread_name", _ENGINE_THREAD, {"name": "engine"}),
    ]
    threads: dict[str | None, int] = {}
    for thread, history in enumerate(histories, start=_ENGINE_THREAD + 1):
        threads[history.request_id] = thread
        records += _request_thread(history, thread, origin)
    records += _instants_and_counters(events, threads, origin)
    return {"traceEvents": records, "displayTimeUnit": "ms"}


def _request_thread(
    history: RequestHistory,
    thread: int,
    origin: float,
) -> Iterator[dict[str, Any]]:
    name = f"{short_id(history.request_id)} {adapter_label(history.adapter)}"
    yield _record(_METADATA, "thread_name", thread, {"name": name})
    for interval in history.intervals:
        # Both ends are rounded, since a viewer drops slices that overlap by a microsecond.
        start = _microseconds(interval.start - origin)
        stop = _microseconds(interval.stop - origin)
        fields = _scalar_fields(interval.event)
        yield _record(_SLICE, interval.phase, thread, fields, ts=start, dur=stop - start)


def _instants_and_counters(
    events: list[Event],
    threads: dict[str | None, int],
    origin: float,
) -> Iterator[dict[str, Any]]:
    counted_step = None
    for event in events:
        time = _microseconds(event.time - origin)
        if isinstance(event, PrefillEvent | DecodeEvent):
            if event.step != counted_step:
                counted_step = event.step
                yield from _counters(event, time)
            continue
        thread = _ENGINE_THREAD
        if not isinstance(event, EvictEvent):
            thread = threads.get(event.request_id, _ENGINE_THREAD)
        yield _record(_INSTANT, event.kind, thread, _scalar_fields(event), ts=time, s="t")


def _counters(event: PrefillEvent | DecodeEvent, time: int) -> Iterator[dict[str, Any]]:
    counts = {
        "K/V blocks": (event.kv_blocks_in_use, event.kv_blocks_cached),
        "Window blocks": (event.window_blocks_in_use, event.window_blocks_cached),
        "State slots": (event.state_slots_in_use, event.state_slots_cached),
    }
    for name, (in_use, cached) in counts.items():
        if in_use:  # a step uses each cache that its model has
            yield _record(_COUNTER, name, _ENGINE_THREAD, {"in use": in_use, "cached": cached}, ts=time)


def _record(
    kind: str,
    name: str,
    thread: int,
    args: dict[str, Any],
    **more: object,
) -> dict[str, Any]:
    return {"ph": kind, "name": name, "pid": 1, "tid": thread, "args": args, **more}


def _scalar_fields(event: Event) -> dict[str, Any]:
    fields = stored_fields(event)
    return {name: value for name, value in fields.items() if not isinstance(value, tuple)}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
