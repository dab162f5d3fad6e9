"""Traces of models with sliding windows or recurrent state. Every later release must explain these."""

from pathlib import Path

import pytest

from lorakit import Trace

KEPT = Path(__file__).with_name("version-3")


@pytest.mark.parametrize(
    ("cache", "in_use", "missing"),
    [("state", "state_slots_in_use", "a snapshot"), ("window", "window_blocks_in_use", "the last blocks")],
)
def test_a_trace_explains_what_a_hit_lacked(cache, in_use, missing):
    trace = Trace.open(KEPT / f"trace-{cache}.jsonl")
    _, second = (event.request_id for event in trace.events if event.kind == "finish")
    assert f"Its first 48 tokens had been computed before, but it lacked {missing}" in trace.explain(second)
    assert all(getattr(event, in_use) for event in trace.events if event.kind == "prefill")
    assert {event.cache for event in trace.events if event.kind == "evict"} == {"kv", cache}
