import asyncio
import gc
import json
import weakref
from itertools import pairwise

import pytest
import tiny

from lorakit import Engine, LorakitError, Trace

SHORT = {"max_tokens": 3, "ignore_eos": True}


def test_a_trace_hears_what_a_hook_hears_until_it_is_closed(engine):
    heard = []
    with engine.trace() as trace, engine.on("*", heard.append):
        engine.generate("Hello", **SHORT)
        asyncio.run(engine.agenerate("Hello", **SHORT))
    engine.generate("Unheard", **SHORT)
    trace.close()
    assert (type(trace.events), trace.events, len(heard)) == (list, heard, 10)
    assert (trace.dropped, trace.notes) == (0, [])


def test_a_trace_outlives_its_engine_and_does_not_hold_it(model):
    engine = Engine(model, device="cpu")
    with engine.trace() as trace:
        engine.generate([tiny.TEXT + " one" * 9, tiny.TEXT + " two" * 9], **SHORT)
    decoder = weakref.ref(engine._core.model.decoder)
    del engine
    gc.collect()
    assert decoder() is None
    assert "then 'two" in trace.explain()


def test_memory_holds_the_newest_events_and_the_file_all(engine, tmp_path):
    with engine.trace(tmp_path / "all", max_events=10) as trace:
        engine.generate("Hello", max_tokens=50, ignore_eos=True)
    everything = Trace.open(tmp_path / "all").events
    assert (trace.events, trace.dropped, len(everything)) == (everything[-10:], 42, 52)
    assert "42 older ones dropped" in repr(trace)
    trace.save(tmp_path / "newest")
    for bounded in (trace, Trace.open(tmp_path / "newest"), Trace.open(tmp_path / "all", max_events=10)):
        assert bounded.events == trace.events
        assert bounded.notes[0].startswith("Dropped the oldest 42 events")


def test_long_prompts_are_bounded_too(engine, monkeypatch):
    monkeypatch.setattr("lorakit.tracing.trace._MAX_ITEMS", 250)
    with engine.trace() as trace:
        for seed in range(5):
            engine.generate(tiny.tokens(100, seed), max_tokens=1)
    assert [event.kind for event in trace.events].count("admit") == 2
    assert trace.dropped + len(trace.events) == 15


def test_without_text_nothing_names_a_token_or_confirms_a_guess(make_engine, tmp_path):
    engine = make_engine(kv_cache_tokens=64)
    with engine.trace() as full, engine.trace(tmp_path / "a", text=False) as one, engine.trace(text=False) as other:
        for seed in (0, 1):
            engine.generate(tiny.tokens(40, seed), max_tokens=12, ignore_eos=True, cache_salt="secret")
    written = (tmp_path / "a").read_text()
    assert "vocabulary" not in written
    for row in [*one.rows(), *map(json.loads, written.splitlines())]:
        assert not row.get("prompt_token_ids")
        assert not row.get("token_ids")

    def digests(trace):
        listed = (
            digest for row in trace.rows() for digest in (*row.get("block_keys", ()), *row.get("fingerprints", ()))
        )
        return {*listed, *(row.get(name) for row in trace.rows() for name in ("missed_key", "salt"))} - {None}

    assert len(digests(one)) > len(digests(full)) > 3
    assert not digests(one) & (digests(full) | digests(other))
    assert "for 12 new tokens" in one.explain()


@pytest.mark.parametrize("arguments", [{"path": 3}, {"text": "no"}, {"max_events": 0}])
def test_bad_arguments_are_refused_and_leave_no_listener(engine, arguments):
    with pytest.raises(LorakitError, match="must be"):
        engine.trace(**arguments)
    assert not any(engine._core.driver.stepper.hooks._listeners.values())


@pytest.fixture
def crowded(make_engine):
    engine = make_engine(kv_cache_tokens=64)
    with engine.trace() as trace:
        engine.generate([tiny.tokens(20), tiny.tokens(20, seed=1)], adapter="plain", max_tokens=30, ignore_eos=True)
    return trace


def test_rows_are_flat_and_one_for_each_event(crowded):
    rows = crowded.rows()
    assert [(row["kind"], row["step"], row["request_id"], row["adapter"]) for row in rows] == [
        (event.kind, event.step, event.request_id, event.adapter) for event in crowded.events
    ]
    assert all(isinstance(value, str | int | float | tuple | None) for row in rows for value in row.values())


def test_the_chrome_export_has_a_thread_of_slices_for_each_request(crowded, tmp_path):
    crowded.save_chrome(tmp_path / "chrome.json")
    records = json.loads((tmp_path / "chrome.json").read_text())["traceEvents"]
    newer = crowded.events[-1].request_id
    threads = {record["args"]["name"]: record["tid"] for record in records if record["name"] == "thread_name"}
    slices = [record for record in records if record["ph"] == "X" and record["tid"] == threads[f"{newer[:8]} plain"]]
    assert len(threads) == 3
    assert {record["name"] for record in slices} == {"adapter load", "queue", "prefill", "decode", "preemption"}
    assert all(0 <= first["ts"] <= first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(slices))
    assert {record["name"] for record in records if record["ph"] == "i"} == {"admit", "preempt", "evict", "finish"}
    assert max(record["args"]["in use"] for record in records if record["ph"] == "C") == 4
    with pytest.raises(LorakitError, match="Cannot write"):
        crowded.save_chrome(tmp_path / "missing" / "chrome.json")
