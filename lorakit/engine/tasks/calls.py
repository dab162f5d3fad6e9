"""Gathers the results of a call that classifies or embeds."""

from typing import Any

import numpy as np

from lorakit.backends.protocol import Floats
from lorakit.base.errors import ClosedError, GenerationError
from lorakit.engine.loop.streams import Call
from lorakit.results import Classification, Completion


def classifications(call: Call, completions: Completion | list[Completion]) -> list[Classification]:
    return _results(call, completions)


def embeddings(call: Call, completions: Completion | list[Completion], hidden_size: int) -> Floats:
    vectors = _results(call, completions)
    if not vectors:
        return np.empty((0, hidden_size), np.float32)
    return np.stack(vectors)


def _results(call: Call, completions: Completion | list[Completion]) -> list[Any]:
    """A failure is raised: unlike an answer, a row of an array has no place for one."""
    assert isinstance(completions, list)
    results = []
    for index, (sequence, completion) in enumerate(zip(call.sequences, completions, strict=True)):
        if sequence.error:
            error = GenerationError(sequence.error)
            error.item = index if len(completions) > 1 else None
            raise error
        if completion.finish_reason == "cancelled":
            raise ClosedError("The engine was closed before this call had ended.")
        assert sequence.task is not None
        results.append(sequence.task.result(completion))
    return results
