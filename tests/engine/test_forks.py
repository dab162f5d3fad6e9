"""An engine in a forked process either answers or says why it cannot. It never hangs."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lorakit import LorakitError, Trace
from lorakit.engine.loop.forks import ForkGuard

SHORT = {"max_tokens": 6, "ignore_eos": True}
REFUSED = "cannot be used in a forked process"

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_a_fork(*calls):
    """What each call returns in one child process, or the message of its refusal."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def attempt(call):
        try:
            return call()
        except LorakitError as error:
            return str(error)

    child = context.Process(target=lambda: theirs.send([attempt(call) for call in calls]))
    child.start()
    theirs.close()
    try:
        assert ours.poll(90), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@contextmanager
def held_at(hold, call):
    """Runs `call` on another thread, and keeps it where `hold` installs a callback."""
    arrived, go_on = threading.Event(), threading.Event()

    def wait(*arguments):
        if not arrived.is_set():
            arrived.set()
            go_on.wait(120)

    hold(wait)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        assert arrived.wait(60)
        try:
            yield running
        finally:
            go_on.set()


def test_an_idle_engine_and_a_new_one_answer_in_the_child(make_engine, compiled, tmp_path):
    def answer(engine):
        return engine.generate("Hello", adapter="plain", **SHORT).token_ids

    def program():
        engine = make_engine(threads=2)
        before = answer(engine)
        with engine.trace(tmp_path / "trace.jsonl"):
            in_the_child = in_a_fork(lambda: answer(engine), lambda: answer(make_engine(threads=2)))
        return [before, *in_the_child, answer(engine)]

    # In a process of its own, since other tests may have left a server's thread in this one.
    assert in_a_fork(program) == [[answer(make_engine())] * 4]
    assert Trace.open(tmp_path / "trace.jsonl").events == [], "the child wrote into its parent's trace"


def test_an_engine_that_was_generating_is_refused_in_the_child(make_engine, adapters, before_forward):
    engine = make_engine()
    expected = engine.generate("Hello", **SHORT).token_ids
    paused = engine.generate("Other", stream=True, **SHORT)
    with held_at(before_forward, lambda: engine.generate("Hello", **SHORT)) as running:
        *refusals, closed, fresh = in_a_fork(
            lambda: engine.generate("Hello", **SHORT),
            lambda: engine.load_adapter("new", adapters["plain"]),
            engine.clear_cache,
            lambda: next(paused),
            engine.close,
            lambda: make_engine().generate("Hello", **SHORT).token_ids,
        )
    assert [REFUSED in message for message in refusals] == [True] * 4
    assert (closed, fresh) == (None, expected)
    assert running.result().token_ids == expected


def test_an_engine_that_watches_is_refused_since_the_child_would_miss_every_change(make_engine):
    engine = make_engine(watch=True)
    (message,) = in_a_fork(lambda: engine.generate("Hello", **SHORT))
    assert REFUSED in message


def test_what_holds_a_gpu_is_refused_even_when_idle():
    guard = ForkGuard(holds_gpu=True)
    (message,) = in_a_fork(guard.check)
    assert "a GPU cannot be used after a fork" in message
    assert not guard.is_unusable
