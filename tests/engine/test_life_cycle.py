"""Threads, tasks, interrupts and closing."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import tiny

from lorakit import Engine, LorakitError, Request

SHORT = {"max_tokens": 30, "ignore_eos": True}
ENDLESS = {"ignore_eos": True}
NAMES = [None, "plain", "wide", "narrow"] * 2


def stepping_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lorakit"]


def test_a_lone_caller_steps_on_its_own_thread(engine, before_forward):
    threads = set()
    before_forward(lambda batch: threads.add(threading.current_thread()))
    engine.generate("Hello", **SHORT)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("callers", ["threads", "tasks"])
def test_concurrent_calls_share_batches(engine, before_forward, eventually, callers):
    expected = [engine.generate("Hello", adapter=name, **SHORT).token_ids for name in NAMES]
    driver, widths = engine._core.driver, []

    def hold_the_first_step(batch):
        if not widths:
            eventually(lambda: len(driver._changes) + len(driver.stepper.sequences()) == len(NAMES))
        widths.append(len(batch.spans))

    async def gather():
        return await asyncio.gather(*(engine.agenerate("Hello", adapter=name, **SHORT) for name in NAMES))

    before_forward(hold_the_first_step)
    if callers == "tasks":
        completions = asyncio.run(gather())
    else:
        with ThreadPoolExecutor(len(NAMES)) as pool:
            completions = list(pool.map(lambda name: engine.generate("Hello", adapter=name, **SHORT), NAMES))
    assert [done.token_ids for done in completions] == expected
    assert max(widths) == len(NAMES)
    eventually(lambda: not stepping_threads())


def test_async_streams_and_blocking_calls_mix_inside_a_running_loop(engine):
    async def run():
        texts = ["", ""]
        async for delta in engine.achat([Request("One"), Request("Two")], stream=True, **SHORT):
            texts[delta.index] += delta.text
            assert engine.generate("Hello", max_tokens=1).token_ids
        return texts

    assert asyncio.run(run()) == [engine.chat(question, **SHORT).text for question in ("One", "Two")]


def test_leaving_a_stream_cancels_it(engine):
    for _ in engine.generate(["One", "Two"], adapter="plain", stream=True, **ENDLESS):
        break
    engine.generate("Never read", adapter="wide", stream=True, **ENDLESS)
    tiny.assert_nothing_held(engine)
    assert engine.stats()["steps"] == 1


def test_leaving_an_async_stream_or_cancelling_a_task_cancels_it(engine, before_forward, eventually):
    before_forward(lambda batch: threading.Event().wait(0.005))

    async def run():
        async for _ in engine.agenerate("One", adapter="plain", stream=True, **ENDLESS):
            break
        task = asyncio.create_task(engine.agenerate("Two", adapter="wide", **ENDLESS))
        await asyncio.to_thread(eventually, lambda: engine.stats()["generated_tokens"] > 5)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(run())
    eventually(lambda: not stepping_threads())
    tiny.assert_nothing_held(engine)
    assert engine.stats()["generated_tokens"] < 500


def test_a_paused_stream_blocks_nobody(engine):
    paused = engine.generate("One", stream=True, **SHORT)
    first = next(paused)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(engine.generate, "Two", **SHORT).result(timeout=30).finish_reason == "length"
    assert first.text + "".join(delta.text for delta in paused) == engine.generate("One", **SHORT).text


def test_ctrl_c_at_any_line_leaves_the_engine_whole(make_engine, compiled):
    engine = make_engine(max_batch_tokens=16)
    settings = {"adapter": "plain", "max_tokens": 2, "logprobs": True}
    expected = tiny.essence(engine.generate(tiny.tokens(20), **settings))
    lines_left, kept = 0, []

    def interrupt_at_a_line(frame, event, argument):
        nonlocal lines_left
        name = frame.f_code.co_filename
        if "lorakit" not in name or "lorakit/engine" not in name or frame.f_code.co_name == "__del__":
            return None
        lines_left -= event == "line"
        if lines_left == 0 and event == "line":
            signal.raise_signal(signal.SIGINT)
        return interrupt_at_a_line

    while lines_left <= 0:
        engine.clear_cache()
        lines_left = len(kept) + 1
        sys.settrace(interrupt_at_a_line)
        try:
            engine.generate(tiny.tokens(20), **settings)
            interrupted = False
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)  # as a notebook keeps the traceback, and all that it refers to
            interrupted = True
        finally:
            sys.settrace(None)
        if not interrupted:
            break
        tiny.assert_nothing_held(engine)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert tiny.essence(engine.generate(tiny.tokens(20), **settings)) == expected
    assert lines_left > 0, "an interrupt was swallowed"
    assert len(kept) > 300


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(engine, before_forward, caplog):
    expected = engine.generate("Hello", **SHORT).token_ids
    failures = [MemoryError()]

    def fail_once(batch):
        if failures:
            raise failures.pop()

    before_forward(fail_once)
    assert ["MemoryError" in done.error for done in engine.generate(["One", "Two"], adapter="plain")] == [True, True]
    assert "A step failed" in caplog.text
    tiny.assert_nothing_held(engine)
    assert engine.generate("Hello", **SHORT).token_ids == expected


def test_a_failure_keeps_its_paths_for_this_machine_only(engine, before_forward):
    def fail(batch):
        raise RuntimeError("cannot map /srv/private models/weights.bin")

    before_forward(fail)
    with engine.trace() as trace, pytest.raises(LorakitError, match="/srv/private models"):
        engine.generate("Hello")
    assert "/srv/private models" in trace.explain()

    finishes = []
    engine.on("finish", finishes.append)
    with (
        engine.serve(0, admin_key="admin") as server,
        httpx2.Client(base_url=server.url, headers={"Authorization": "Bearer admin"}, trust_env=False) as client,
    ):
        body = {"model": "plain", "prompt": "Hello"}
        replies = [client.post("/v1/completions", json=body | {"stream": stream}) for stream in (False, True)]
        replies.append(client.get("/trace"))
        replies.append(client.get(f"/trace/{finishes[-1].request_id}"))
    for reply in replies:
        assert "RuntimeError" in reply.text
        assert "private models" not in reply.text


def test_a_timeout_raised_by_a_signal_handler_reaches_its_program(engine, before_forward):
    def time_out(batch):
        raise TimeoutError

    before_forward(time_out)
    with pytest.raises(TimeoutError):
        engine.generate(["One", "Two"], adapter="plain")
    tiny.assert_nothing_held(engine)


def test_closing_cancels_what_runs_and_frees_the_model(engine, before_forward, eventually):
    decoder = weakref.ref(engine._core.model.decoder)
    before_forward(lambda batch: threading.Event().wait(0.005))
    paused = engine.generate("One", stream=True, **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(engine.generate, "Two", **ENDLESS)
        eventually(lambda: engine.stats()["requests_running"] == 2)
        engine.close()
        assert running.result().finish_reason == "cancelled"
    assert list(paused)[-1].completion.finish_reason == "cancelled"
    assert decoder() is None
    with pytest.raises(LorakitError, match="closed"):
        engine.generate("Hello")


def test_a_dropped_engine_is_freed_at_once(model, adapters, eventually):
    engine = Engine(model, adapters=adapters, device="cpu")
    decoder, registry = weakref.ref(engine._core.model.decoder), weakref.ref(engine._core.registry)
    gc.disable()
    try:
        engine.generate("Hello", adapter="plain", **SHORT)
        asyncio.run(engine.agenerate("Hello", **SHORT))
        del engine
        eventually(lambda: decoder() is None and registry() is None)  # each holds the weights
    finally:
        gc.enable()


def test_a_stream_keeps_its_engine_alive(model):
    stream = Engine(model, device="cpu").generate("Hello", stream=True, **SHORT)
    gc.collect()
    assert list(stream)[-1].completion.finish_reason == "length"


def test_the_process_exits_cleanly_in_the_middle_of_a_step(model, compiled):
    script = f"""
import asyncio, lorakit
engine = lorakit.Engine({str(model)!r}, device="cpu")
stream = engine.agenerate(["Hello"] * 200, stream=True, ignore_eos=True)
asyncio.run(stream.__anext__())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
