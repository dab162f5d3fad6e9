"""A class or an embedding has the same bits however it is run, and changes no answer beside it."""

import shutil

import numpy as np
import pytest
import tiny

from lorakit import LorakitError, Request
from lorakit.engine.loop.streams import Call, complete

LONG = tiny.tokens(70)
TASKS = [
    ("classify", {"adapter": "mood"}),
    ("classify", {"adapter": "reward"}),
    ("embed", {"adapter": "search", "pooling": "mean"}),
    ("embed", {"adapter": "search", "pooling": "last"}),
    ("embed", {"adapter": None, "pooling": "mean"}),
]


@pytest.fixture(autouse=True)
def exact(compiled):
    """Only the compiled core promises the same bits."""


def bits(result):
    return result.tolist() if isinstance(result, np.ndarray) else result.logits


def alone(engine):
    return [bits(getattr(engine, task)([LONG], **settings)[0]) for task, settings in TASKS]


def together(engine, chats):
    """Submits the chats, and behind them all of the tasks, before any step."""
    core = engine._core
    sequences = core.prepare(chats, {}, chat=False).sequences
    for task, settings in TASKS:
        sequences += core.prepare_task(task, [LONG], settings).sequences
    completions = complete(Call(engine, core.driver, sequences, is_batch=True))
    finished = list(zip(sequences, completions, strict=True))[len(chats) :]
    return completions[: len(chats)], [bits(sequence.task.result(completion)) for sequence, completion in finished]


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 23, "speculative": "ngram", "speculative_tokens": 3}])
def test_tasks_share_steps_with_answers(make_task_engine, options):
    chats = [Request([7, 8, 9] * 4, adapter=name, **tiny.SCORED) for name in ("plain", None)]
    quiet = make_task_engine(prefix_caching=False)
    engine = make_task_engine(**options)
    with engine.trace() as trace:
        answers, results = together(engine, chats)
    assert results == alone(quiet)
    assert list(map(tiny.essence, answers)) == [tiny.essence(quiet.generate(chat)) for chat in chats]
    steps = {name: {event.step for event in trace.events if event.adapter == name} for name in ("plain", "mood")}
    assert steps["plain"] & steps["mood"]
    tiny.assert_nothing_held(engine)


def test_only_the_last_tokens_state_can_follow_a_cache_hit(make_task_engine):
    engine = make_task_engine()
    first = alone(engine)
    with engine.trace() as trace:
        assert alone(engine) == first
    assert [event.cached_tokens for event in trace.events if event.kind == "admit"] == [64, 64, 0, 64, 0]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_mean_goes_on_after_a_preemption(make_task_engine, prefix_caching):
    """The answer needs a new block while the text, which holds all the others, is half read."""
    engine = make_task_engine(kv_cache_tokens=96, max_batch_tokens=8, prefix_caching=prefix_caching)
    core = engine._core
    (chat,) = core.prepare([tiny.tokens(11, seed=1)], {"max_tokens": 8, "ignore_eos": True}, chat=False).sequences
    (text,) = core.prepare_task("embed", [LONG], {"adapter": "search", "pooling": "mean"}).sequences
    with engine.trace() as trace:
        _, completion = complete(Call(engine, core.driver, [chat, text], is_batch=True))
    (preemption,) = [event for event in trace.events if event.kind == "preempt"]
    assert preemption.request_id == text.id
    assert 0 < preemption.tokens < len(LONG)
    expected = make_task_engine().embed([LONG], adapter="search", pooling="mean")[0]
    assert bits(text.task.result(completion)) == bits(expected)


def test_states_that_are_not_finite_raise(make_engine, model, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][5] = np.nan
        return tensors

    tiny.edit_tensors(shutil.copytree(model, tmp_path / "model") / "model.safetensors", spoil)
    engine = make_engine(tmp_path / "model")
    with pytest.raises(LorakitError, match=r"Item 1 .*NaN or infinite"):
        engine.embed([[4, 6], [5, 6]])
    tiny.assert_nothing_held(engine)
