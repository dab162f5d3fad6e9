"""Several answers to one prompt share the work of preparing it."""

import threading

import pytest

from lorakit import LorakitError
from lorakit.engine.intake import intake
from lorakit.engine.loop.streams import complete

SETTINGS = {"adapter": "plain", "max_tokens": 6, "temperature": 1.0, "json_schema": {"type": "string"}}


@pytest.fixture
def on_shaping(monkeypatch):
    """Calls a function each time that a request's grammar is about to be compiled."""
    shape_answer = intake.shape_answer

    def install(callback):
        def patched(*arguments, **keywords):
            callback()
            return shape_answer(*arguments, **keywords)

        monkeypatch.setattr(intake, "shape_answer", patched)

    return install


def test_copies_are_prepared_once_and_answer_as_separate_requests_would(engine, on_shaping):
    alone = [engine.chat("Hi", seed=seed, **SETTINGS).token_ids for seed in (7, 8, 9)]
    compiled = []
    on_shaping(lambda: compiled.append(True))
    answers = complete(engine._core.prepare("Hi", {"seed": 7, **SETTINGS}, chat=True, copies=3))
    assert [answer.token_ids for answer in answers] == alone
    assert len(compiled) == 1


def test_cancelling_stops_the_preparation_and_releases_the_adapter(engine, on_shaping):
    cancelled = threading.Event()
    on_shaping(cancelled.set)
    with pytest.raises(LorakitError, match="cancelled"):
        engine._core.prepare("Hi", SETTINGS, chat=True, copies=64, cancelled=cancelled)
    assert engine.stats()["adapters_pinned"] == 0
