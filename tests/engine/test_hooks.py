import asyncio
import bdb
import dataclasses
import signal
import subprocess
import sys
import threading

import pytest
import tiny

from lorakit import LorakitError
from lorakit.base import events

SHORT = {"max_tokens": 3, "ignore_eos": True}


def listen(engine, kind="*"):
    heard = []
    engine.on(kind, heard.append)
    return heard


def test_a_request_tells_its_whole_story(make_engine):
    engine = make_engine(max_batch_tokens=20)
    engine.generate(tiny.tokens(17), adapter="plain", max_tokens=1)
    heard = listen(engine)
    completion = engine.generate(tiny.tokens(50), adapter="plain", **SHORT)
    admit, first, second, *_, finish = heard
    assert [event.kind for event in heard] == ["admit", "prefill", "prefill", "decode", "decode", "finish"]
    assert [event.step for event in heard] == [1, 1, 2, 3, 4, 4]
    assert {(event.request_id, event.adapter) for event in heard} == {(completion.id, "plain")}
    assert (admit.cached_tokens, admit.reusable_tokens, admit.resumed) == (16, 48, False)
    spans = [(event.start, event.stop, event.reused_tokens, event.computed_tokens) for event in (first, second)]
    assert spans == [(16, 36, 16, 20), (36, 50, 16, 14)]
    assert list(finish.token_ids) == completion.token_ids
    with pytest.raises(dataclasses.FrozenInstanceError):
        admit.step = 0


def test_an_eviction_says_what_went_whose_it_was_and_who_needed_the_room(make_engine):
    engine = make_engine(kv_cache_tokens=128)
    evictions, admissions = listen(engine, "evict"), listen(engine, "admit")
    owner = engine.generate(tiny.tokens(100), adapter="plain", max_tokens=1)
    needy = engine.generate(tiny.tokens(60, seed=1), max_tokens=1)
    (event,) = evictions
    assert (event.cache, event.reason, event.start, event.stop) == ("kv", "full", 64, 96)
    assert (event.owner_request_id, event.adapter, event.request_id) == (owner.id, "plain", needy.id)
    engine.generate(tiny.tokens(100), adapter="plain", max_tokens=1)
    assert admissions[-1].missed_key == event.block_keys[0]
    engine.clear_cache()
    assert (evictions[-1].reason, evictions[-1].request_id) == ("cleared", None)


def test_preemptions_and_adapter_changes_are_heard(make_engine, adapters):
    engine = make_engine(kv_cache_tokens=64)
    preemptions, changes, admissions = (listen(engine, kind) for kind in ("preempt", "adapter", "admit"))
    older, newer = engine.generate([tiny.tokens(20), tiny.tokens(20, seed=1)], max_tokens=30, ignore_eos=True)
    assert (preemptions[0].request_id, preemptions[0].for_request_id) == (newer.id, older.id)
    assert [event.resumed for event in admissions] == [False, False, True]
    engine.load_adapter("a", adapters["plain"])
    engine.load_adapter("a", adapters["wide"])
    engine.unload_adapter("a")
    assert [event.action for event in changes] == ["load", "replace", "unload"]
    assert changes[0].version != changes[1].version == changes[2].version


def test_a_removed_hook_hears_nothing_and_no_event_is_built(make_engine, monkeypatch):
    engine, heard = make_engine(kv_cache_tokens=64), []
    engine.on("*", heard.append).remove()
    for event_type in events.EVENT_TYPES.values():
        monkeypatch.setattr(event_type, "__init__", lambda self, **fields: heard.append(fields))
    engine.generate([tiny.tokens(20), tiny.tokens(20, seed=1)], max_tokens=30, ignore_eos=True)
    assert (heard, engine.stats()["preemptions"] > 0) == ([], True)


def test_an_awaited_call_has_told_everything_when_it_returns(engine):
    heard = []
    engine.on("finish", lambda event: (threading.Event().wait(0.05), heard.append(event.request_id)))
    assert [asyncio.run(engine.agenerate("Hello", **SHORT)).id] == heard


def test_a_hook_that_raises_is_reported_once_and_harms_nothing(engine, caplog):
    expected = engine.generate("Hello", **SHORT).token_ids
    engine.on("*", lambda event: engine.generate("Waiting here would never end"))
    heard = listen(engine, "decode")
    assert engine.generate("Hello", **SHORT).token_ids == expected
    assert (len(heard), len(caplog.records)) == (2, 1)
    assert "A hook cannot wait" in caplog.text
    tiny.assert_nothing_held(engine)


def test_ctrl_c_gets_through_a_hook_that_never_returns(engine):
    expected = engine.generate("Hello", **SHORT).token_ids

    def stuck(event):
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait(600)

    with engine.on("decode", stuck), pytest.raises(KeyboardInterrupt):
        engine.generate("Hello", **SHORT)
    tiny.assert_nothing_held(engine)
    assert engine.generate("Hello", **SHORT).token_ids == expected


@pytest.mark.parametrize("leaving", [bdb.BdbQuit, SystemExit])
def test_quitting_a_debugger_or_the_program_gets_through_a_hook(engine, leaving):
    def leave(event):
        raise leaving

    with engine.on("decode", leave), pytest.raises(leaving):
        engine.generate("Hello", **SHORT)
    tiny.assert_nothing_held(engine)


def test_a_debugger_in_a_hook_can_read_the_engine(model):
    script = f"""
import lorakit
engine = lorakit.Engine({str(model)!r}, device="cpu")
def look(event):
    breakpoint()
engine.on("prefill", look)
print(engine.generate([5] * 20, max_tokens=2, ignore_eos=True).finish_reason)
"""
    typed = "p ('blocks', engine.stats()['kv_blocks_in_use'], event.stop)\ncontinue\n"
    result = subprocess.run([sys.executable, "-c", script], input=typed, capture_output=True, text=True, check=True)
    assert "('blocks', 2, 20)" in result.stdout
    assert result.stdout.endswith("length\n")


def test_an_unknown_kind_is_refused(engine):
    with pytest.raises(LorakitError, match="one of admit, prefill"):
        engine.on("prefil", print)
